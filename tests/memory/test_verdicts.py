"""From moments to a verdict, an interval and a risk, on moments made up for the purpose."""

import math

import pytest

from tests.memory.toy import toy
from vrambench.errors import InputError
from vrambench.memory.behaviour import ExtrapolationError
from vrambench.memory.checks import admission_check, cache_room_check
from vrambench.memory.constants import Constants, Stack
from vrambench.memory.engines import CacheRoom
from vrambench.memory.evidence import extend_coverage
from vrambench.memory.forecast import forecast, forecast_reading
from vrambench.memory.terms import CACHE, Moment
from vrambench.memory.uncertainty import spread_mib, uncertainty_of
from vrambench.memory.usage import judge, stages_of, usages_of
from vrambench.memory.validate import validate
from vrambench.spec import Profile, Reading, Stage, State

CAPACITY, FACTORS = 20500, {"": 1, "half": 0.5}
Z = math.log(19) * math.sqrt(3) / math.pi  # the 95th percentile of a logistic distribution of variance 1


def moment(stage=Stage.ROLLOUT, asked=False, **terms):
    return Moment(stage, [(name, mib, "") for name, mib in terms.items()], asked)


def usages(*moments):
    return usages_of(list(moments), FACTORS, CAPACITY)


def uncertainty(*moments, job=None, cache=None, beyond=()):
    found = usages(*moments)
    peak = max(usage.peak_mib for usage in found if usage.counts)
    return uncertainty_of(job or toy(), found, peak, cache, Stack(interval_scale=1), beyond)


@pytest.mark.parametrize(
    ("need", "cache", "peak", "state"),
    [
        (CAPACITY - 2048, 0, CAPACITY - 2048, State.WITHIN_MARGIN),
        (18000, 1000, 19000, State.ABOVE_MARGIN),
        (18000, 9000, CAPACITY, State.ABOVE_MARGIN),
        (CAPACITY + 1, 9000, CAPACITY + 1, State.MEMORY_FAILURE),
    ],
)
def test_the_allocators_cache_fills_a_gpu_and_never_overflows_it(need, cache, peak, state):
    found = usages(Moment(Stage.ROLLOUT, [("weights", 2 * need, "half"), (CACHE, 2 * cache, "half")]))
    assert judge(toy(), found, True) == (state, peak, Stage.ROLLOUT)
    terms = stages_of(toy(), found, FACTORS)[Stage.ROLLOUT].terms
    assert terms == {"weights": need} | ({CACHE: peak - need} if peak > need else {})


def test_an_admission_check_counts_only_if_it_fails():
    def judged(asked):
        check = moment(Stage.INITIALIZING, True, weights=500, engine_reservation=asked)
        found = usages(check, moment(weights=900))
        admission = admission_check(toy(), found[0])
        assert (admission.needed_mib, admission.available_mib) == (asked, 20000)
        return (*judge(toy(), found, True), "refuses" in admission.message)

    assert judged(20000) == (State.WITHIN_MARGIN, 900, Stage.ROLLOUT, False)
    assert judged(20001) == (State.MEMORY_FAILURE, 20501, Stage.INITIALIZING, True)


@pytest.mark.parametrize("stage", [Stage.OLD_LOGPROB, Stage.ACTOR_UPDATE])
@pytest.mark.parametrize(("logits", "first"), [(CAPACITY, False), (CAPACITY + 1, True)])
def test_a_pass_that_fails_only_beside_the_optimizer_comes_after_the_first_wake_up(stage, logits, first):
    found = usages(
        moment(stage, logits=logits, optimizer_state=900), moment(Stage.WEIGHT_SYNC, weights=30000)
    )
    assert judge(toy(), found, True)[1:] == (30000, stage if first else Stage.WEIGHT_SYNC)


@pytest.mark.parametrize(
    ("room", "words"),
    [(2048, "The KV cache gets 2.0"), (1024, "to start: the KV cache gets 1.0"), (-512, "4.0 GiB by 0.5")],
)
def test_the_cache_must_hold_one_sequence(room, words):
    check = cache_room_check(toy(), CacheRoom(room, 2048, 4096, 4096))
    assert check.passed == (room == 2048) and words in check.message


def test_spreads_add_as_variances():
    amounts = {"sampler": 800, "logits": 1500, "saved_activations": 500, "kv_cache": 9000, "weights": 1200}
    assert spread_mib(amounts, True, 2, ()) == pytest.approx(2 * math.hypot(100, 800 / 4, 2000 / 10))
    assert spread_mib(amounts, False, 1, ()) == pytest.approx(math.hypot(100, 200, 60))
    beyond = [ExtrapolationError(300, 0.1), ExtrapolationError(50, 0)]  # of all but the engine's budget
    assert spread_mib(amounts, True, 1, beyond) == pytest.approx(math.hypot(300, 300, 400, 50))


def test_the_interval_ends_where_the_risk_is_one_in_twenty():
    peak = CAPACITY - 100 * Z
    assert uncertainty(moment(weights=peak)) == pytest.approx((peak - 100 * Z, CAPACITY, 0.05))


def test_real_lengths_widen_the_interval_unless_they_are_forced():
    known = {"lengths.profile": Profile(100, 300)}
    for changes, share in ((known, 0.1), (known | {"lengths.forced_response": 500}, 0.03), ({}, 0.03)):
        high = uncertainty(moment(logits=8000), job=toy(changes)).high_mib
        assert high == pytest.approx(8000 + Z * math.hypot(100, 8000 * share))


def test_a_doubtful_moment_below_the_peak_may_set_the_top():
    low, high, _ = uncertainty(moment(weights=10000), moment(sampler=9000))
    assert (low, high) == pytest.approx((10000 - 100 * Z, 9000 + Z * math.hypot(100, 9000 / 4)))


def test_the_allocators_cache_widens_the_interval_up_to_the_capacity_and_adds_no_risk():
    low, high, risk = uncertainty(moment(weights=10000, allocator_cache=10000))
    assert (low, high) == pytest.approx((20000 - Z * math.hypot(100, 1200), CAPACITY))
    assert risk < 1e-9


def test_the_risks_of_the_cache_and_of_a_second_bucket():
    spread = 200 + 0.01 * 3000
    tight = CacheRoom(1000, 1000 - Z * spread, 4096, 4000)
    assert uncertainty(moment(weights=5000), cache=tight).failure_probability == pytest.approx(0.05)
    job, ample = toy({"rollout.bucket_mib": 2048}), CacheRoom(9000, 64, 4096, 10000)
    risks = [uncertainty(moment(weights=CAPACITY - free), job=job, cache=ample)[2] for free in (2047, 2048)]
    assert risks == pytest.approx([0.004, 0], abs=1e-9)


@pytest.mark.parametrize("unmodelled", [(), ("option=1: it is left out",)])
def test_the_fitting_lengths_halve_the_prompt_until_a_response_as_long_fits(unmodelled):
    caps = {"lengths.max_prompt": 2048, "lengths.max_response": 2048, "unmodelled": unmodelled}
    job = toy(caps, micro_batch=32, batch_size=64)
    constants = Constants(coverage=extend_coverage({}, [job]))

    def fits(prompt, response):
        reading = Reading(job.changed({"lengths.profile": Profile(prompt, response, 2048)}))
        return forecast_reading(reading, constants, allow_unmodelled=True).safe

    means = forecast(job, constants).fits_while
    prompt, response = means.mean_prompt_tokens, means.mean_response_tokens
    assert response >= prompt and fits(prompt, response)
    assert not fits(2 * prompt, 2 * prompt) and not fits(prompt, 1.15 * response)


def test_too_small_a_host_is_a_reason_of_its_own():
    result = forecast(toy({"host_memory_mib": 32 << 10}), Constants())
    assert result.unsafe_because == ("Each node needs about 40 GiB of host memory, and has 32.",)


@pytest.mark.parametrize(
    ("path", "least", "most"),
    [
        ("already_used_mib", 0, CAPACITY),
        ("margin_mib", 0, CAPACITY - 1),
        ("trainer.lora_rank", 0, 2**31),
        ("trainer.micro_batch", 1, 2**31),
    ],
)
def test_the_bounds_of_a_possible_job(path, least, most):
    for inside, outside in ((least, least - 1), (most, most + 1)):
        validate(toy({path: inside}))
        with pytest.raises(InputError):
            validate(toy({path: outside}))


def test_an_ample_cache_is_no_refusal():
    assert "refuses" not in cache_room_check(toy(), CacheRoom(3072, 2048, 4096, 4096)).message
