import numpy as np
import pytest

from tests.support.builders import predictions_from_raw, reference_case
from yolox_distill.losses import assignment, detection_loss, simota

CASES = ["loss_real", "loss_crowded", "loss_large_boxes"]


@pytest.mark.parametrize("pairs_at_once", [2**24, 2**12])
@pytest.mark.parametrize("name", CASES)
def test_assignment_is_identical_to_yolox(assets, name, pairs_at_once, monkeypatch):
    monkeypatch.setattr(assignment, "_MAX_PAIRS_AT_ONCE", pairs_at_once)
    case, raw, targets = reference_case(assets, name)
    result = simota(predictions_from_raw(raw, case["size"]), targets)
    np.testing.assert_array_equal(result.matched_box, case["matched_box"])
    np.testing.assert_allclose(result.matched_iou, case["matched_iou"], atol=1e-5)


@pytest.mark.parametrize("name", CASES)
def test_terms_and_gradients_match_yolox(assets, name):
    case, raw, targets = reference_case(assets, name)
    predictions = predictions_from_raw(raw.requires_grad_(), case["size"])
    terms = detection_loss(predictions, targets, simota(predictions, targets), use_l1=True)
    for term, value in terms.items():
        assert value.item() == pytest.approx(case[f"loss_{term}"], rel=1e-4)
    sum(terms.values()).backward()
    np.testing.assert_allclose(raw.grad, case["grad"], rtol=1e-4, atol=1e-6 * np.abs(case["grad"]).max())
