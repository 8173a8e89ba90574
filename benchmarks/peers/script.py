"""What `bvjax decompose` does, as a user would write it: `python script.py FILE REPLICATES`."""

import sys

import numpy as np
import pandas as pd
from sklearn.linear_model import PoissonRegressor

frame, rng = pd.read_csv(sys.argv[1]), np.random.default_rng(0)
used = frame[["Area", "VehPower", "VehAge", "DrivAge", "BonusMalus", "VehBrand", "VehGas"]]
x = pd.get_dummies(used, drop_first=True).assign(Density=np.log(frame.Density)).to_numpy(float)
y, weight = (frame.ClaimNb / frame.Exposure).to_numpy(), frame.Exposure.to_numpy()
test, train = np.split(rng.permutation(len(y)), [len(y) // 5])
x_train, x_test = np.asfortranarray(x[train]), x[test]

model, logs = PoissonRegressor(alpha=0, solver="newton-cholesky", warm_start=True, tol=1e-8), []
for _ in range(int(sys.argv[2])):
    counts = np.bincount(rng.integers(len(train), size=len(train)), minlength=len(train))
    model.fit(x_train, y[train], sample_weight=weight[train] * counts)
    logs.append(np.log(model.predict(x_test)))
variance = 2 * (np.exp(logs).mean(axis=0) - np.exp(np.mean(logs, axis=0)))
print(np.average(variance, weights=weight[test]))
