"""`optimizer.state_dtype=bfloat16`, from end to end."""

import pytest

from jaxllama.common.errors import UserError
from tests import support

HALF = {"train__dtype": "bfloat16", "optimizer__state_dtype": "bfloat16"}


def test_it_learns_nearly_as_float32_does_and_resumes_exactly(small, unbroken):
    whole = support.train(small("whole", **HALF))
    assert support.column(whole) == pytest.approx(support.column(unbroken), rel=0.01)
    for _ in range(2):
        halves = support.train(small("halves", stop__every_steps=4, **HALF))
    assert support.column(halves) == support.column(whole)
    halved = {name for name, array in support.saved_arrays(whole, 8).items() if array.dtype == "bfloat16"}
    assert len(halved) == 3 * 8 and all(name.endswith((".kernel", "head")) for name in halved)


def test_a_run_goes_on_in_the_other_precision_only_by_its_weights(small, unbroken):
    with pytest.raises(UserError, match=r"keeps that run's model and optimizer, but optimizer\.state_dtype was"):
        support.train(small("fork", fork_from=f"{unbroken}@4", **HALF))
    started = support.train(small("started", init_from=f"{unbroken}@8", stop__every_steps=1, **HALF))
    in_float32 = support.train(small("in_float32", init_from=f"{unbroken}@8", stop__every_steps=1))
    assert support.column(started) == pytest.approx(support.column(in_float32), rel=2e-3)
    with pytest.raises(UserError, match=r"state_dtype was 'bfloat16'.*--config\.init_from="):
        support.train(small("started", init_from=f"{unbroken}@8", train__dtype="bfloat16"))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"train__dtype": "float16"}, "cannot be combined with train.dtype=float16"),
        ({"lora__rank": 2}, "cannot be combined with lora.rank"),
        ({"optimizer__state_dtype": "float16"}, "optimizer.state_dtype"),
    ],
)
def test_what_it_cannot_do_is_refused(small, changes, message):
    with pytest.raises(UserError, match=message):
        small(**HALF | changes)
