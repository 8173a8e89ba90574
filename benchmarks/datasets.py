"""Real portfolios from the folder `BVJAX_DATA`, or else generated ones of the same shape."""

import os
from pathlib import Path

import numpy as np

import bvjax as bv


def folder():
    return os.environ.get("BVJAX_DATA")


def french():
    import pandas as pd

    if folder():
        return pd.read_parquet(Path(folder()) / "freMTPL2freq.parquet")
    frame = pd.DataFrame(bv.motor_portfolio(678_013))
    return frame.astype(dict.fromkeys(["Area", "VehBrand", "VehGas", "Region"], "category"))


def australian():
    import pandas as pd

    if folder():
        return pd.read_parquet(Path(folder()) / "dataCar.parquet")
    made = pd.DataFrame(bv.motor_portfolio(67_856))
    columns = {"numclaims": "ClaimNb", "exposure": "Exposure", "gender": "VehGas", "area": "Area"}
    return pd.DataFrame({name: made[own] for name, own in columns.items()}).assign(
        veh_value=np.log(made.Density) / 3,
        veh_body=made.Region.where(made.Region < "R13", "other"),
        veh_age=np.minimum(made.VehAge // 3, 3),
        agecat=np.minimum(made.DrivAge // 10, 7).clip(2),
    )
