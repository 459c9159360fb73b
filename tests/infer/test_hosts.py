"""Chains on several devices, in several processes."""

import json
import os
import socket
import subprocess
import sys

import numpy as np
import numpyro
import numpyro.distributions as dist

import numpyro_ode as npo

OPTIONS = {"data": {"y": 1.0}, "chains": 3, "draws": 250, "warmup": 50, "progress": False}


def model(y):
    numpyro.sample("y", dist.Normal(numpyro.sample("a", dist.Normal())), obs=y)


def test_two_processes_with_two_devices_each_give_the_draws_of_one(recwarn):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "2", "JAX_PLATFORMS": "cpu"}
    processes = [
        subprocess.Popen(
            [sys.executable, __file__, address, str(rank)], env=environment, stdout=subprocess.PIPE
        )
        for rank in range(2)
    ]
    try:
        reports = [json.loads(p.communicate(timeout=240)[0].splitlines()[-1]) for p in processes]
    finally:
        for process in processes:
            process.kill()
    alone = npo.mcmc(model, **OPTIONS).posterior.a
    for report in reports:
        np.testing.assert_array_equal(report["a"], alone)
        assert report["computed"] == 2 * 300
    assert len({device for report in reports for device in report["devices"]}) == 4


if __name__ == "__main__":
    import jax

    jax.distributed.initialize(
        sys.argv[1], 2, int(sys.argv[2]), coordinator_bind_address=sys.argv[1]
    )
    from numpyro_ode.infer import nuts

    chunks, first_rows = [], nuts.first_rows

    def watched(rows, count):
        chunks.append((rows.lp.device.id, count))
        return first_rows(rows, count)

    nuts.first_rows = watched
    a = npo.mcmc(model, **OPTIONS).posterior.a.to_numpy().tolist()
    devices, counts = zip(*chunks, strict=True)
    print(json.dumps({"a": a, "devices": devices, "computed": sum(counts)}))
