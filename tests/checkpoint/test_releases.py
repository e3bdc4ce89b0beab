"""Downloads, from a server on loopback."""

import hashlib
import io
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import torch

from tests.support.builders import tiny_network
from tests.support.commands import command
from tests.support.plans import requested
from yolox_distill.checkpoint.contents import ModelInfo, load_checkpoint
from yolox_distill.checkpoint.releases import ARCHITECTURES, MIRROR_VARIABLE, SHA256, local_weights
from yolox_distill.errors import UserError
from yolox_distill.exp import get_exp
from yolox_distill.models.network import Architecture
from yolox_distill.release_names import RELEASES


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        server.requests.append(self.path)
        # GitHub, too, answers with a redirect.
        if not self.path.startswith("/stored/"):
            self.send_response(302)
            self.send_header("Location", f"/stored{self.path}")
            self.end_headers()
            return
        self.send_response(server.status)
        if server.announced:
            self.send_header("Content-Length", server.announced)
        self.end_headers()
        self.wfile.write(server.body)

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def release_bytes():
    file = io.BytesIO()
    torch.save({"model": tiny_network(0.0625, num_classes=80).state_dict()}, file)
    return file.getvalue()


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    return tmp_path / "torch" / "hub" / "checkpoints"


@pytest.fixture
def server(release_bytes, cache, monkeypatch):
    """Serves a tiny network, which every release is then taken to be. One has no hash."""
    for name in RELEASES:
        monkeypatch.setitem(ARCHITECTURES, name, Architecture(0.33, 0.0625, False, 80))
        monkeypatch.setitem(SHA256, name, hashlib.sha256(release_bytes).hexdigest())
    monkeypatch.delitem(SHA256, "yolox-m")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.status, server.body, server.announced = [], 200, release_bytes, len(release_bytes)
        monkeypatch.setenv(MIRROR_VARIABLE, f"http://127.0.0.1:{server.server_port}/")
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def kept(cache):
    return [file.name for file in cache.iterdir() if file.suffix != ".lock"]


def test_a_release_is_downloaded_once_with_progress(server, cache, release_bytes, capsys):
    assert local_weights("yolox-s") == local_weights(Path("yolox_s")) == cache / "yolox_s.pth"
    assert (cache / "yolox_s.pth").read_bytes() == release_bytes
    assert server.requests == ["/yolox_s.pth", "/stored/yolox_s.pth"]
    assert kept(cache) == ["yolox_s.pth"]
    assert "100%" in capsys.readouterr().err


def test_ranks_that_ask_together_share_one_download(server, release_bytes):
    with ThreadPoolExecutor(4) as ranks:
        seen = list(ranks.map(lambda _: local_weights("yolox-l").read_bytes(), range(4)))
    assert seen == [release_bytes] * 4
    assert server.requests.count("/yolox_l.pth") == 1


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (lambda whole: {"body": whole[:1000]}, "not a whole checkpoint"),
        (lambda whole: {"body": whole[:-1000], "announced": None}, "not a whole checkpoint"),
        (lambda _: {"body": b"<html>Sign in</html>", "announced": 20}, "not a whole checkpoint"),
        (lambda _: {"body": b"", "announced": None}, "not a whole checkpoint"),
        (lambda _: {"body": b"", "announced": None, "status": 404}, "404: Not Found"),
    ],
)
def test_a_bad_answer_is_not_kept(server, cache, release_bytes, fault, reason):
    vars(server).update(fault(release_bytes))
    with pytest.raises(UserError, match=reason):
        local_weights("yolox-m")
    assert kept(cache) == []

    server.status, server.body, server.announced = 200, release_bytes, None
    assert local_weights("yolox-m").read_bytes() == release_bytes


@pytest.mark.parametrize(
    ("name", "width", "reason"), [("yolox-s", 0.0625, "invalid hash value"), ("yolox-m", 0.125, "another network")]
)
def test_a_whole_checkpoint_that_is_not_the_release_is_not_kept(server, cache, name, width, reason):
    torch.save({"model": tiny_network(width, num_classes=80, seed=5).state_dict()}, file := io.BytesIO())
    server.body, server.announced = file.getvalue(), None
    with pytest.raises(UserError, match=reason):
        local_weights(name)
    assert kept(cache) == []


def test_the_releases_have_the_published_sizes():
    with torch.device("meta"):
        millions = [sum(map(torch.numel, one.build().parameters())) / 1e6 for one in ARCHITECTURES.values()]
    assert millions == pytest.approx([0.91, 5.06, 9.0, 25.3, 54.2, 99.1, 63.7], rel=0.005)
    assert list(ARCHITECTURES) == list(RELEASES)


def test_a_cached_file_serves_by_its_architecture_whatever_its_hash(assets, cache):
    cache.mkdir(parents=True)
    for name in ("yolox_nano.pth", "yolox_s.pth"):
        (cache / name).symlink_to(assets / "weights/yolox_nano_coco.pth")
    assert load_checkpoint("yolox-nano").info.test_size == (416, 416)
    with pytest.raises(UserError, match=r"not Megvii's yolox-s \(depth 0.33, width 0.5, 80 classes\)"):
        load_checkpoint("yolox-s")


def test_offline_the_message_tells_what_to_put_where(server, cache, release_bytes, monkeypatch):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        monkeypatch.setenv(MIRROR_VARIABLE, address)
        with pytest.raises(UserError) as caught:
            load_checkpoint("yolox-x")
        assert f"{address}/yolox_x.pth" in str(caught.value)
        assert str(caught.value).endswith(str(cache / "yolox_x.pth"))

        (cache / "yolox_x.pth").write_bytes(release_bytes)
        assert load_checkpoint("yolox-x").class_count == 80


def test_a_cache_that_cannot_be_made_is_named(cache, tmp_path):
    (tmp_path / "torch").write_text("in the way")
    with pytest.raises(UserError, match="TORCH_HOME"):
        local_weights("yolox-s")


def test_a_release_knows_its_classes_and_size(server):
    info = load_checkpoint("yolox-tiny").info
    assert (info.classes[0], info.classes[79], info.test_size) == ("person", "toothbrush", (416, 416))
    assert {name: (side, side) for name, side in RELEASES.items()} == {
        name: get_exp(exp_name=name.replace("yolox-darknet", "yolov3")).test_size for name in RELEASES
    }


def test_another_network_in_the_cache_is_not_given_coco_names(cache, tiny_teacher):
    cache.mkdir(parents=True)
    (cache / "yolox_s.pth").write_bytes(tiny_teacher.read_bytes())
    with pytest.raises(UserError, match="is not Megvii's yolox-s"):
        load_checkpoint("yolox-s")


def test_a_file_comes_before_the_release_of_its_name(server, tmp_path, release_bytes, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("yolox-s").write_bytes(release_bytes)
    assert load_checkpoint("yolox-s").info == ModelInfo()
    assert server.requests == []


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ("yolox-large", "Did you mean 'yolox-l'"),
        ("yolox-nanno", "Did you mean 'yolox-nano'"),
        ("weights/yolox_s.pth", "Did you mean 'yolox-s'"),
        ("best_ckpt.pth", "Check the path"),
    ],
)
def test_a_near_miss_gets_a_suggestion(text, answer, capsys):
    assert command("eval", "-c", text) == 2 and answer in capsys.readouterr().err
    with pytest.raises(UserError, match=answer):
        load_checkpoint(text)


def test_parsing_a_name_downloads_nothing(server, tiny_teacher):
    for name in (Path("yolox-l"), tiny_teacher):
        assert requested(command, "train", "-n", "yolox-s", "-c", name).options.checkpoint == name
    assert server.requests == []
