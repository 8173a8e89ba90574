"""The options that `decompose` and `tune` share."""

import argparse
from pathlib import Path
from typing import Any

from bvjax._families import families
from bvjax._families.family import Family
from bvjax._families.links import LINKS

# Each family, and the option that it needs.
_FAMILIES: dict[str, tuple[Any, str | None]] = {
    "gaussian": (families.Gaussian, None),
    "poisson": (families.Poisson, None),
    "gamma": (families.Gamma, None),
    "inverse-gaussian": (families.InverseGaussian, None),
    "tweedie": (families.Tweedie, "power"),
    "binomial": (families.Binomial, None),
    "negative-binomial": (families.NegativeBinomial, "theta"),
}
ROLES = {
    "exposure": "the response is a total over this exposure",
    "weight": "prior weights",
    "offset": "an offset on the link scale",
    "groups": "rows that share this label stay together",
    "claims": "the number of claims: the response is then their cost, as frequency × severity",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", type=Path, help="a CSV, Excel or Parquet file")
    add("formula", help='such as "ClaimNb ~ DrivAge + Area"')
    add(
        "--family", choices=_FAMILIES, type=str.lower, help="default gaussian; with --claims, gamma"
    )
    add("--power", type=float, help="of the tweedie family, from 1 to 2")
    add("--theta", type=float, help="of the negative-binomial family")
    add("--link", choices=LINKS, help="default identity, logit for binomial, log for the rest")
    for role, meaning in ROLES.items():
        add(f"--{role}", metavar="COLUMN", help=meaning)
    add("--where", metavar="EXPR", help='use only the rows where this holds, as in "Exposure > 0"')
    add("--test", metavar="EXPR", help='hold out these rows, as in "Year == 2010"; default a fifth')
    add("--tables", type=Path, metavar="FILE.xlsx", help="write the rating tables")
    add("--sheet", help="of a workbook, where several have the formula's columns")
    add("--encoding", help="of a CSV file that is not UTF-8, such as cp1252")
    add("--decimal", choices=".,", metavar="MARK", help="a point or a comma, where it is in doubt")
    add("--penalty", type=float, default=0.0, help="the ridge penalty (default 0)")
    add("--json", action="store_true", help="print the figures as JSON")


def response_of(formula: str) -> str:
    return formula.split("~")[0].strip()


def family_name(options: argparse.Namespace) -> str:
    return options.family or ("gamma" if options.claims else "gaussian")


def family_of(options: argparse.Namespace) -> Family:
    """With --claims, that of the severity."""
    make, needed = _FAMILIES[family_name(options)]
    for name in ("power", "theta"):
        if (getattr(options, name) is None) == (name == needed):
            verb = "needs" if name == needed else "takes no"
            raise ValueError(f"--family {family_name(options)} {verb} --{name}.")
    return make(getattr(options, needed)) if needed else make()
