"""The rules by which CI leaves cases out."""

import itertools
import random

import pytest
import thinned_sweeps

pytestmark = pytest.mark.no_device


class Item:
    def __init__(self, **parameters):
        self.callspec, self.params = self, parameters


def test_every_value_is_kept_with_few_of_the_combinations():
    cases = [Item(model=model, form=form) for model, form in itertools.product(range(13), "abcd")]
    random.Random(0).shuffle(cases)
    kept = thinned_sweeps.each_value(cases)
    assert len(kept) == 13
    for name in ("model", "form"):
        assert {case.params[name] for case in kept} == {case.params[name] for case in cases}


def test_most_values_drops_values_only_where_there_are_no_combinations_to_drop():
    combined = [Item(model=model, form=form) for model, form in itertools.product(range(13), "abcd")]
    assert thinned_sweeps.most_values(combined) == thinned_sweeps.each_value(combined)
    kept = thinned_sweeps.most_values([Item(size=size) for size in range(7)])
    assert [case.params["size"] for case in kept] == [0, 3, 6]


def test_the_drawn_examples_that_are_kept_are_consecutive():
    """Tests take turns among their forms by the example's number."""
    kept = thinned_sweeps.each_value([Item(example=example) for example in range(4, 18)])
    assert [case.params["example"] for case in kept] == [4, 5, 6, 7, 8]


@pytest.mark.parametrize("rule", [thinned_sweeps.each_value, thinned_sweeps.most_values])
@pytest.mark.parametrize("case", [Item(), Item(example=3)], ids=["plain", "drawn"])
def test_a_test_with_one_case_is_kept(rule, case):
    assert rule([case]) == [case]


def test_a_tenth_does_not_depend_on_the_other_cases():
    cases = [Item() for _ in range(1000)]
    for index, case in enumerate(cases):
        case.nodeid = f"test_file.py::test_name[{index}]"
    kept = thinned_sweeps.a_tenth(cases)
    assert 70 < len(kept) < 130
    assert kept == [case for case in cases if thinned_sweeps.a_tenth([case])]
