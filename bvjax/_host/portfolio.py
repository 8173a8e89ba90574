"""A generated motor portfolio, for trying things out."""

import numpy as np

_REGIONS, _BRANDS = 22, 11


def motor_portfolio(policies: int = 20_000, seed: int = 0) -> dict[str, np.ndarray]:
    """The columns of made-up policies, for `pandas.DataFrame` or `polars.DataFrame`.

    They are named as in the French freMTPL2 data. `ClaimNb` is Poisson with mean `Exposure` times
    `Frequency`, the true rate: young drivers, a high bonus-malus and dense towns claim more often,
    and regions and brands, of very uneven sizes, differ a little. `ClaimAmount` is the claims'
    total cost, which is higher for powerful and new cars.
    """
    rng = np.random.default_rng(seed)
    region_effects, brand_effects = rng.normal(0, 0.2, _REGIONS), rng.normal(0, 0.1, _BRANDS)
    region, brand = (_uneven(rng, levels, policies) for levels in (_REGIONS, _BRANDS))
    age = 18 + np.round(72 * rng.beta(2, 3.2, policies))
    youth = np.exp(-(age - 18) / 10)
    bonus_malus = 50 + np.round(rng.gamma(0.2 + 3 * youth, 16))
    log_density, power = rng.uniform(2, 10, policies), 4 + rng.poisson(2.5, policies)
    eta = 0.9 * youth + 0.012 * (bonus_malus - 50) + 0.05 * log_density + 0.02 * power
    frequency = 0.05 * np.exp(eta + region_effects[region] + brand_effects[brand])
    exposure = np.minimum(rng.uniform(0.05, 1.3, policies), 1).round(2)
    columns = {
        "ClaimNb": rng.poisson(exposure * frequency),
        "Exposure": exposure,
        "Area": np.array(list("ABCDEF"))[((log_density - 2) * 0.75).astype(int)],
        "VehPower": power,
        "VehAge": rng.poisson(rng.gamma(2, 3.5, policies)),
        "DrivAge": age.astype(int),
        "BonusMalus": bonus_malus.astype(int),
        "VehBrand": _labels("B", _BRANDS)[brand],
        "VehGas": rng.choice(["Diesel", "Regular"], policies),
        "Density": np.exp(log_density).round().astype(int),
        "Region": _labels("R", _REGIONS)[region],
        "Frequency": frequency,
    }
    severity = 1500 * np.exp(0.06 * (power - 6) - 0.03 * columns["VehAge"])
    return columns | {
        "ClaimAmount": (rng.gamma(0.7 * columns["ClaimNb"]) * severity / 0.7).round(2)
        + 0.01 * columns["ClaimNb"]
    }


def _uneven(rng: np.random.Generator, levels: int, size: int) -> np.ndarray:
    shares = 1 / np.arange(2, levels + 2)
    return rng.choice(levels, size, p=shares / shares.sum())


def _labels(letter: str, count: int) -> np.ndarray:
    return np.array([f"{letter}{number:02}" for number in range(1, count + 1)])
