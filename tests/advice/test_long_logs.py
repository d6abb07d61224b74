from tests.frameworks.readers.inputs import ACTOR, FIXED, read
from vrambench.advice import growth
from vrambench.fitting.profiles import constants_for
from vrambench.frameworks.lengths import ObservedLengths, StepLengths


def test_a_log_that_keeps_growing_takes_few_forecasts_and_gives_the_same_steps(monkeypatch):
    reading = read(None, *FIXED, "data.max_response_length=8192", f"{ACTOR}ppo_micro_batch_size_per_gpu=32")
    observed = ObservedLengths.of_steps((StepLengths(n, 20.0 * n, 8192, 99.0, 99) for n in range(1, 400)), ())
    constants, forecast, calls = constants_for(None), growth.forecast_once, []
    monkeypatch.setattr(growth, "forecast_once", lambda *given: calls.append(1) or forecast(*given))

    def answer(most):
        calls.clear()
        monkeypatch.setattr(growth, "_MOST_FORECASTS", most)
        return growth.with_lengths(reading, observed, constants), growth.growth_of(
            reading.job, observed, constants
        )

    every = answer(1000)
    assert every[1].capacity.step > 1
    assert answer(20) == every
    assert len(calls) < 200
