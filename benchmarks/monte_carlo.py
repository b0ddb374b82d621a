"""Monte Carlo with fresh weights for each example, against one draw for the whole sample.

    python -m benchmarks.monte_carlo [--rows 60000] [--device cuda] [--tiny]

The slack of a Monte Carlo estimate depends only on how many independent terms it has. The usual
code gets one term from each pass over the sample, and makes 150,000 passes. Here a few of those are
timed and the rest extrapolated. The time does not depend on the data, so the rows are random.
"""

import argparse
import math
import time

import numpy as np
import torch

from genbound._certify.methods.pac_bayes import Draws, Posterior
from genbound._certify.opening import Request, open_job
from genbound._data.sample import open_sample
from genbound.theory._pac_bayes import monte_carlo_upper

TERMS, TIMED, DELTA = 150_000, 3, 0.01


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=60_000)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--tiny", action="store_true")
    options = parser.parse_args()
    arch, terms = "mlp:600,600,600", TERMS
    if options.tiny:
        arch, terms, options.rows = "mlp:8", 1000, 200
    device, rng = options.device, np.random.default_rng(0)
    clock = time.process_time if device.type == "cpu" else time.perf_counter
    x, y = rng.standard_normal((options.rows, 784), np.float32), rng.integers(0, 10, options.rows)
    request = Request(method="pac-bayes", options={"arch": arch, "std": 1}, device=str(device))
    job = open_job(request, open_sample((x, y)))
    space = job.space
    posterior = Posterior(space).requires_grad_(False)
    x, y = job.inputs, job.y
    mean, std = posterior.moments()
    network = space.network(mean)

    def whole_sample() -> float:
        started = clock()
        network[1].load_state_dict(space.named(mean + std * torch.randn_like(mean)))
        batches = zip(x.split(2000), y.split(2000), strict=True)
        int(sum((network(rows).argmax(1) != labels).sum() for rows, labels in batches))
        return clock() - started

    usual = min(whole_sample() for _ in range(TIMED))
    passes, started = math.ceil(terms / len(y)), clock()
    shortfalls = job.monte_carlo(Draws(posterior, rng), 0, passes)
    int((shortfalls >= 0).sum())
    own = clock() - started

    def slack(terms: int) -> float:
        return monte_carlo_upper(terms // 10, terms, DELTA) - 0.1

    print(f"One draw for the whole sample: {usual:.3g} s (the best of {TIMED})")
    hours = usual * terms / 3600
    print(f"{terms:,} such draws, extrapolated: {hours:.3g} h, slack {slack(terms):.5f}")
    print(f"{passes} passes with fresh weights: {own:.3g} s, slack {slack(len(shortfalls)):.5f}")
    print(f"{usual * terms / own:,.0f} times as fast; slacks are at 10 % error, δ = {DELTA}")


if __name__ == "__main__":
    main()
