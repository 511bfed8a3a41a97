import _thread
import math
import signal
import threading

import numpy as np
import pytest
from numba import njit
from numpy.testing import assert_allclose, assert_array_equal

from sb3_twotimescale.approximation import iterate, runner
from sb3_twotimescale.checks import DivergenceError
from sb3_twotimescale.schedules import PowerLaw

python_and_numba = pytest.mark.parametrize("decorator", [lambda function: function, njit], ids=["python", "numba"])


def sample_switch(x, y, xi, rng):
    """A two-state Markov chain whose stationary probability of state 1 is sigmoid(x)."""
    on_probability = 1 / (1 + math.exp(-x))
    flip_probability = (1 - on_probability if xi else on_probability) / 2
    return 1 - xi if rng.random() < flip_probability else xi


# F, G, the noise, the limit, and the tolerance for the mean of 4 replicas after 1e6 steps
PROBLEMS = {
    "additive": (
        lambda x, y, xi: x - 2 * y + 3 + xi[0],
        lambda x, y, xi: x - 1 - y + xi[1],
        lambda x, y, xi, rng: (rng.normal() * (1 + abs(math.sin(x))), rng.normal()),
        (5, 4),
        0.03,
    ),
    "mixing": (
        lambda x, y, xi: x - 2 * y * xi**2 + 3,
        lambda x, y, xi: x - 1 - y + xi,
        lambda x, y, xi, rng: 0.8 * xi + 0.6 * rng.normal(),
        (5, 4),
        0.15,
    ),
    "controlled": (lambda x, y, xi: 3 - 4 * y, lambda x, y, xi: xi - y, sample_switch, (math.log(3), 0.75), 0.03),
}


def run_problem(name, *arguments, decorator=lambda function: function, **settings):
    F, G, noise = map(decorator, PROBLEMS[name][:3])
    return iterate(F, G, 0, 0, *arguments, noise=noise, **{"seed": 0} | settings)


@pytest.mark.parametrize("name", PROBLEMS)
def test_converges_for_each_noise_class(name):
    *_, limit, tolerance = PROBLEMS[name]
    result = run_problem(name, 1e6, decorator=njit, replicas=4)
    assert_allclose([result.x.mean(), result.y.mean()], limit, atol=tolerance)
    assert len(set(result.x)) == 4
    python_result = run_problem(name, 2000, record_every=1000)
    assert_allclose(python_result.xs, result.xs[0, :3], rtol=1e-10)


@python_and_numba
def test_arrays_and_projection_match_reference_loop(decorator):
    def compute_slow_direction(x, y, xi):
        return y[:2] - x * xi[0] + 1

    def compute_fast_direction(x, y, xi):
        return x.sum() - y + xi

    def sample_noise(x, y, xi, rng):
        return 0.5 * xi + rng.normal(x[0], 1.0, 3)

    slow_step = PowerLaw(0.1, 1, 10)
    x0 = np.array([1.0, 2.0])
    settings = {"slow_step": slow_step, "fast_step": lambda progress: 0.2 * progress, "record_every": 30, "seed": 5}
    radii = {"projection_radius": 1.5, "fast_projection_radius": 4}
    F, G, noise = map(decorator, (compute_slow_direction, compute_fast_direction, sample_noise))
    result = iterate(F, G, x0, [0, 0, 0], 100, noise=noise, noise0=np.ones(3), **settings, **radii)

    rng = np.random.default_rng(5).spawn(1)[0]
    x = np.array([1.0, 2.0])
    y = np.zeros(3)
    xi = np.ones(3)
    xs = [x0]
    for n in range(100):
        xi = sample_noise(x, y, xi, rng)
        slow_direction = compute_slow_direction(x, y, xi)
        fast_direction = compute_fast_direction(x, y, xi)
        x = x + slow_step.at(n) * slow_direction
        y = y + 0.2 * (1 - n / 100) * fast_direction
        x = x * min(1, 1.5 / np.linalg.norm(x))
        y = y * min(1, 4 / np.linalg.norm(y))
        xs.append(x)
    assert_array_equal(result.steps, [0, 30, 60, 90, 100])
    assert_allclose(result.xs, np.array(xs)[result.steps])
    assert_allclose(result.y, y)
    assert_array_equal(x0, [1, 2])


def test_projection_stops_at_the_boundary():
    result = iterate(njit(lambda x, y, xi: 3 - y), njit(lambda x, y, xi: x - y), 0, 0, 5000, projection_radius=2)
    assert (result.x, result.y) == pytest.approx((2, 2))


@pytest.mark.parametrize("steps", [1, 7, runner.CHUNK_SIZE, runner.CHUNK_SIZE + 1])
def test_n_steps_draw_n_samples(steps):
    samples = iter(range(steps))
    settings = {"noise": lambda x, y, xi, rng: next(samples), "slow_step": 1}
    assert iterate(lambda x, y, xi: xi, lambda x, y, xi: 0, 0, 0, steps, **settings).x == sum(range(steps))


@python_and_numba
def test_data_rows_are_used_in_order_and_averages_match_iterates(decorator):
    data = np.random.default_rng(0).normal(3, 1, (runner.CHUNK_SIZE + 100, 2))
    F = decorator(lambda x, y, xi: xi - x)
    G = decorator(lambda x, y, xi: xi[0] - y)
    result = iterate(F, G, [0, 0], 0, noise=data, slow_step=PowerLaw(1, 1), record_every=1)
    assert_allclose(result.xs[1:], data.cumsum(axis=0) / np.arange(1, len(data) + 1)[:, None])  # the running mean
    assert_allclose(result.x_average, result.xs[1 + len(data) // 2 :].mean(axis=0))
    short_result = iterate(F, G, [0, 0], 0, 50, noise=data, average_from=10, record_every=1)
    assert short_result.y_average == pytest.approx(short_result.ys[11:].mean())


def test_data_can_be_records_or_lists():
    records = np.array([(1, 0.5), (0, 2.0)], dtype=[("i", int), ("value", float)])
    F = njit(lambda x, y, xi: xi["value"] * xi["i"])
    G = njit(lambda x, y, xi: 0.0)
    assert iterate(F, G, 0, 0, noise=records, slow_step=1).x == 0.5
    assert iterate(lambda x, y, xi: xi, G.py_func, 0, 0, noise=[1, 2, 3], slow_step=1).x == 6


def test_average_has_lower_error_than_last_iterate():
    result = run_problem("additive", 1e5, decorator=njit, replicas=20, fast_step=0.1)
    assert abs(result.y_average - 4).mean() < 0.3 * abs(result.y - 4).mean()


@python_and_numba
def test_projection_finds_lagrange_multiplier(decorator):
    """Minimise E (y − ξ)² / 2 with y ≤ 1 in each entry. For ξ of mean (3, 0), y = (1, 0) and x = (2, 0)."""
    data = np.random.default_rng(0).normal([3, 0], 1, (100_000, 2))
    F = decorator(lambda x, y, xi: y - 1)
    G = decorator(lambda x, y, xi: xi - y - x)
    result = iterate(F, G, [0, 0], [0, 0], noise=data, projection=decorator(lambda x: np.maximum(x, 0.0)))
    assert result.xs.min() == 0
    assert_allclose([result.x_average, result.y_average], [[2, 0], [1, 0]], atol=0.03)


def test_fast_projection_is_applied_and_does_not_hide_nan():
    def clip_to_one(y):
        return y if y < 1 else 1

    assert iterate(lambda x, y, xi: 0, lambda x, y, xi: 1, 0, 0, 100, fast_projection=clip_to_one).y == 1
    with pytest.raises(DivergenceError):
        iterate(lambda x, y, xi: 0, lambda x, y, xi: math.nan, 0, 0, 100, fast_projection=clip_to_one)


def test_tdc_converges_on_bairds_counterexample_where_td_diverges():
    features = np.zeros((7, 8))
    features[range(6), range(6)] = 2
    features[:6, 7] = 1
    features[6, 6:] = (1, 2)
    initial_weights = [1, 1, 1, 1, 1, 1, 10, 1]
    states = np.random.default_rng(0).integers(7, size=200_000)

    @njit
    def compute_td_error(x, s):
        return np.sum((0.9 * features[6] - features[s]) * x)

    G = njit(lambda x, y, s: (compute_td_error(x, s) - np.sum(features[s] * y)) * features[s])
    tdc = njit(lambda x, y, s: compute_td_error(x, s) * features[s] - 0.9 * np.sum(features[s] * y) * features[6])
    settings = {"slow_step": PowerLaw(0.02, 0.9, 1e5), "fast_step": PowerLaw(0.1, 0.6, 1e5), "noise": states}
    assert abs(features @ iterate(tdc, G, initial_weights, np.zeros(8), **settings).x).max() < 0.01
    with pytest.raises(DivergenceError):
        iterate(lambda x, y, s: compute_td_error(x, s) * features[s], lambda x, y, s: 0, initial_weights, 0, **settings)


def test_keyboard_interrupt_stops_compiled_run():
    F, G, noise = map(njit, PROBLEMS["mixing"][:3])
    iterate(F, G, 0, 0, 1, noise=noise)
    handler = signal.getsignal(signal.SIGINT)
    for _ in range(10):
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.01, _thread.interrupt_main).start()
            iterate(F, G, 0, 0, 1e12, noise=noise)
    assert signal.getsignal(signal.SIGINT) is handler


def test_numba_and_python_functions_can_be_mixed():
    F, G, noise = PROBLEMS["mixing"][:3]
    assert_array_equal(iterate(F, G, 0, 0, 100, noise=njit(noise), seed=0).xs, run_problem("mixing", 100).xs)


def test_replica_is_independent_of_replica_count():
    assert_array_equal(run_problem("mixing", 100, replicas=5).ys[:2], run_problem("mixing", 100, replicas=2).ys)


def test_exceeding_bound_raises_divergence_error():
    with pytest.raises(DivergenceError, match=r"bound 1e\+12 at step 40 .*α = 1,"):  # 2**39 < 1e12 < 2**40
        iterate(lambda x, y, xi: x, lambda x, y, xi: -y, 1, 0, 1e12, slow_step=1)
    with pytest.raises(DivergenceError, match=r"replica 0.*step 1 .*‖y‖ = nan"):
        iterate(lambda x, y, xi: 0, lambda x, y, xi: math.nan, 1, 0, 10, replicas=2, fast_projection_radius=1)


def test_on_divergence_mark_sets_diverged_replicas_to_nan():
    def sample_sign_once(x, y, xi, rng):
        return xi or rng.choice([-1, 1])

    settings = {"noise": sample_sign_once, "slow_step": 1, "replicas": 8, "on_divergence": "mark", "seed": 0}
    result = iterate(lambda x, y, xi: xi * x, lambda x, y, xi: -y, 1, 0, 100, **settings)
    assert set(result.diverged_at) == {0, 40}
    assert_array_equal(result.x, np.where(result.diverged_at, np.nan, 0))
    assert_array_equal(result.x_average, result.x)
    assert_array_equal(result.xs[result.diverged_at > 0, 39], 2**39)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"steps": 0}, "`steps`"),
        ({"x0": [1, np.nan]}, "`x0`"),
        ({"x0": [1, 2]}, r"`F` returns shape \(\), but `x0` has \(2,\)"),
        ({"G": lambda x, y, xi: None}, "`G` must return"),
        ({"slow_step": -1}, "`slow_step`"),
        ({"projection_radius": 0}, "`projection_radius`"),
        ({"steps": 1e12, "record_every": 1}, "Increase `record_every`"),
        ({"noise": np.ones(9)}, "9 rows, too few for 10 steps"),
        ({"noise": np.ones(10), "replicas": 2}, "identical replicas"),
        ({"noise": [0] * 9 + [np.nan]}, "not finite in row 9"),
        ({"noise": "log.csv"}, "`noise` must be a function, or an array"),
        ({"steps": None}, "`steps`"),
        ({"average_from": 10}, "`average_from`"),
        ({"projection": abs, "projection_radius": 1}, "either a function"),
        ({"projection": lambda x: None}, "`projection` must return"),
        ({"on_divergence": "ignore"}, "`on_divergence`"),
    ],
)
def test_invalid_arguments_raise(changes, message):
    arguments = {"F": lambda x, y, xi: -y, "G": lambda x, y, xi: -y, "x0": 0, "y0": 0, "steps": 10}
    with pytest.raises(ValueError, match=message):
        iterate(**arguments | changes)


@python_and_numba
def test_functions_may_modify_iterates_in_place(decorator):
    def compute_slow_direction(x, y, xi):
        y -= 3
        x[:] = -y
        return x

    def compute_fast_direction(x, y, xi):
        x -= y
        y[:] = x + xi
        return y

    def sample_noise(x, y, xi, rng):
        x[:] = 0
        y[:] = 0
        return rng.normal()

    settings = {"x0": np.ones(2), "y0": np.full(2, 2.0), "steps": 50, "seed": 0}
    expected = iterate(
        lambda x, y, xi: 3 - y, lambda x, y, xi: x - y + xi, noise=lambda x, y, xi, rng: rng.normal(), **settings
    )
    actual = iterate(
        decorator(compute_slow_direction), decorator(compute_fast_direction), noise=decorator(sample_noise), **settings
    )
    assert_allclose(actual.xs, expected.xs)
    assert_allclose(actual.ys, expected.ys)
