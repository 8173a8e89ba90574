"""One process of `test_devices.py`: python spread.py TASK PORT PROCESSES NUMBER."""

import json
import os
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import bvjax as bv


def world():
    return bv.Simulation(jnp.exp, np.linspace(-1, 1, 30))


def rows():
    x = np.linspace(-1, 1, 31)
    return bv.Data(x, np.round(2 + x + np.sin(40 * x)), groups=np.arange(31) // 2)


def keep(model, data):
    return model.coef, jax.random.key(data.y.argmax())


def solve_something(model, data):
    return jnp.linalg.solve(jnp.eye(2) + data.y[:4].reshape(2, 2), model.coef)


def values(devices):
    run = {"key": jax.random.key(0), "devices": devices}
    line, curve, degrees = bv.Polynomial(), bv.Polynomial(2), {"degree": [1, 2]}
    swept = bv.sweep(line, world(), degrees, replicates=101, chunk=7, **run)
    coef, keys = bv.replicate(curve, world(), keep, replicates=8, **run)
    counts = bv.GLM(bv.Poisson(), penalty=1)
    return {
        "sweep": [swept.variance, swept.se.variance, swept.bias2, swept.replicates],
        "fewer than devices": bv.risk(line, world(), replicates=2, **run),
        "replicate": np.c_[coef, jax.random.key_data(keys)],
        "in turns": bv.replicate(curve, world(), solve_something, replicates=8, **run),
        "folds": bv.compare({"line": line}, bv.KFold(rows()), **run).total,
        "bootstrap": bv.decompose(
            counts, bv.Bootstrap(rows(), rows()), replicates=10, **run
        ).variance,
        "jit": jax.jit(lambda: bv.replicate(curve, world(), replicates=8, **run).coef)(),
    }


def gradients(devices):
    run = {"key": jax.random.key(0), "replicates": 10, "devices": devices}

    def risk(z):
        return bv.risk(bv.Credibility(3, z=z), levels(), **run)

    def variance(z):
        return bv.decompose(bv.Credibility(3, z=z), levels(), **run).variance

    tuned = bv.tune(bv.Credibility(3), levels(), "z", **run)
    return {
        "risk": jax.value_and_grad(risk)(0.3),
        "vmap of grad": jax.jit(jax.vmap(jax.grad(risk)))(jnp.array([0.3, 0.6])),
        "second": jax.jit(jax.hessian(risk))(0.3),
        "decompose": jax.value_and_grad(variance)(0.3),
        "tune": [tuned.learner.z, tuned.risk],
    }


def levels():
    return bv.Simulation(jnp.sin, np.arange(12) % 3)


def across_hosts(devices):
    run = {"key": jax.random.key(0), "replicates": 11, "devices": devices}

    def variance(z):
        return bv.decompose(bv.Credibility(3, z=z), levels(), **run).variance

    def risk(z):
        return bv.risk(bv.Credibility(3, z=z), levels(), **run)

    slope = jax.grad(variance)(0.3)
    coef, keys = bv.replicate(bv.Polynomial(2), world(), keep, **run)
    return {
        "a step on": [slope, variance(0.3 - slope / 10)],
        "replicate": np.c_[coef, jax.random.key_data(keys)],
        "risk": [jax.value_and_grad(risk)(0.3), jax.jit(jax.value_and_grad(risk))(0.3)],
    }


def mishaps(devices):
    with pytest.raises(ValueError, match="differ") as refusal:
        bv.risk(bv.Polynomial(), world(), key=jax.random.key(jax.process_index()), devices=devices)
    print(refusal.value, flush=True)

    def keep(model, data):
        jax.debug.callback(end_or_report)
        return model.coef

    def end_or_report():
        if jax.process_index():
            os._exit(1)
        print("running", flush=True)

    run = {"key": jax.random.key(0), "replicates": 8, "devices": devices}
    return {"answer": bv.replicate(bv.Polynomial(), world(), keep, **run)}


def plain(figures):
    return {name: np.asarray(own, float).tolist() for name, own in figures.items()}


if __name__ == "__main__":
    task, port, count, number = sys.argv[1], *map(int, sys.argv[2:])
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_num_cpu_devices", 3 if count == 1 else 2)
    if count > 1:
        jax.distributed.initialize(
            address := f"127.0.0.1:{port}",
            count,
            number,
            coordinator_bind_address=address,
            cluster_detection_method="deactivate",
            heartbeat_timeout_seconds=10,
            shutdown_timeout_seconds=30,
        )
    print(json.dumps(plain(globals()[task](jax.devices()))), flush=True)
