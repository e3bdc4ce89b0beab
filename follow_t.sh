#!/bin/sh
# The tests' helper `assembled` is now `tests.support.plans.built`.
for file in $(grep -rlw assembled tests --include='*.py'); do
    sed -i -E '/^from tests.support.commands import /{
        s/import assembled$/import/; s/assembled, //; s/, assembled//
        s/$/\nfrom tests.support.plans import built/
        s/^from tests.support.commands import\n//
    }; s/\bassembled\(/built(/g' "$file"
done
