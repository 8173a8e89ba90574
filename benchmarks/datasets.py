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


def belgian():
    """With rare values merged into their neighbours, as a filed model has them."""
    import pandas as pd

    if folder():
        frame = pd.read_parquet(Path(folder()) / "beMTPL97.parquet")
    else:
        made, rng = pd.DataFrame(bv.motor_portfolio(163_212)), np.random.default_rng(0)
        columns = {"nclaims": "ClaimNb", "expo": "Exposure", "ageph": "DrivAge", "agec": "VehAge"}
        frame = pd.DataFrame({name: made[own] for name, own in columns.items()}).assign(
            bm=np.minimum(made.BonusMalus // 4, 30),
            power=8 * made.VehPower + rng.integers(8, size=len(made)),
            postcode=14 * rng.integers(583, size=len(made)),
            coverage=made.Area.where(made.Area < "C", "C"),
            fuel=made.VehGas,
            sex=rng.choice(["female", "male"], len(made)),
        )
    return frame.assign(
        age=frame.ageph.clip(20, 82),
        car_age=frame.agec.clip(0, 20),
        power_band=frame.power.clip(32, 90) // 2,
        bonus=frame.bm.rank(method="dense").clip(upper=20).astype(int),
        district=pd.qcut(frame.postcode, 110, labels=False, duplicates="drop"),
    )


def swedish():
    import pandas as pd

    if folder():
        return pd.read_csv(Path(folder()) / "dataOhlsson.csv").query("duration > 0")
    made = pd.DataFrame(bv.motor_portfolio(62_474))
    columns = {"antskad": "ClaimNb", "duration": "Exposure", "agarald": "DrivAge", "zon": "Area"}
    columns |= {"fordald": "VehAge", "mcklass": "VehPower", "bonuskl": "VehBrand", "kon": "VehGas"}
    return pd.DataFrame({name: made[own] for name, own in columns.items()})
