#!/bin/sh
# The tests' helper `assembled` is now `tests.support.plans.built`.
for file in $(grep -rlw assembled tests --include='*.py'); do
    sed -i -E '/^from tests.support.commands import /{
        s/import assembled$/import/; s/assembled, //; s/, assembled//
        s/$/\nfrom tests.support.plans import built/
        s/^from tests.support.commands import\n//
    }; s/\bassembled\(/built(/g' "$file"
done
# A custom network is compared with the standard one of its Exp's size, which by default is YOLOX-l and slow to build.
for file in $(grep -rlE '^"""A (custom )?network .* exports in a moment' tests --include='*.py'); do
    grep -q 'depth, width' "$file" ||
        sed -i 's|^class Exp(Base):$|&\n    depth, width = 0.33, 1 / 64  # of the standard network that a custom one is compared with\n|' "$file"
done
# The test of timing itself needs the real number of passes.
for file in $(grep -rl '^def test_latency_is_the_median' tests --include='*.py'); do
    grep -q 'mark.full_size' "$file" || sed -i 's/^def test_latency_is_the_median/@pytest.mark.full_size\n&/' "$file"
done
