import base64
import html.parser
import re
import shlex
import xml.etree.ElementTree

import numpy as np
import pandas as pd
import pytest

import bvjax as bv
from bvjax._cli.main import main
from bvjax._report import sections
from bvjax._report.page import Page

HOSTILE = '</td><img src="x" onerror="alert(1)">$a_$&amp;'
FORMULA = "ClaimNb ~ DrivAge + cred(`<i>Region`)"


class Parsed(html.parser.HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts, self.pictures = set(), [], []
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        if tag == "img":
            svg = dict(attributes)["src"].removeprefix("data:image/svg+xml;base64,")
            self.pictures.append(xml.etree.ElementTree.fromstring(base64.b64decode(svg)))

    def handle_data(self, text):
        self.texts += [text] * bool(text.strip())

    def after(self, text, count):
        place = self.texts.index(text) + 1
        return self.texts[place : place + count]


@pytest.fixture
def frame():
    frame = pd.DataFrame(bv.motor_portfolio(2000))
    return frame.assign(**{"<i>Region": frame.Region.replace({"R01": HOSTILE, "R02": "北\x1b"})})


@pytest.fixture
def command(frame, tmp_path):
    frame.to_csv(tmp_path / "a b.csv", index=False)
    options = ["--family", "poisson", "--exposure", "Exposure", "--report", tmp_path / "r.html"]
    return list(map(str, [tmp_path / "a b.csv", FORMULA, *options]))


@pytest.mark.thorough
def test_a_report_holds_the_figures_and_reproduces_itself(frame, command, tmp_path, capsys):
    assert (
        main(["decompose", *command, "--k", "20", "--replicates", "40", "--truth", "DrivAge"]) == 0
    )
    page, printed = Parsed(tmp_path / "r.html"), capsys.readouterr().out
    assert page.after("variance", 2) == list(
        re.search(r"\nvariance +(\S+) +(\S+)", printed).groups()
    )
    assert not page.tags & {"i", "script", "link", "a"}
    assert HOSTILE in page.texts
    assert "assumed truth" in page.after("The finding", 1)[0]
    assert len(page.pictures) == 3
    headings = ["The finding", "Actual against expected", "Relativities", "Method"]
    assert [own for own in page.texts if own in headings] == headings
    assert any(HOSTILE[:20] in "".join(picture.itertext()) for picture in page.pictures)

    data = bv.Data.from_frame(frame, FORMULA, exposure="Exposure")
    model = bv.GLM(bv.Poisson(), k=20).fit(data)
    assert any(f"base rate, {model.base_rate:#.4g}," in text for text in page.texts)
    rating = model.ratings(data)["<i>Region"].to_frame().loc[HOSTILE]
    shown = np.array(page.after(HOSTILE, 3), float)
    np.testing.assert_allclose(shown, rating[["weight", "z", "estimate"]], 0.01)

    again = shlex.split(*page.after("To reproduce this", 1))
    first = (tmp_path / "r.html").read_bytes()
    assert again[-2:] == ["--seed", "0"]
    assert main(again[1:]) == 0
    assert (tmp_path / "r.html").read_bytes() == first


@pytest.mark.thorough
def test_tune_reports_too(command, tmp_path):
    assert main(["tune", *command]) == 0
    headings = {"The finding", "Actual against expected", "Relativities", "Credibility"}
    assert headings <= set(texts := Parsed(tmp_path / "r.html").texts)
    assert any(own.startswith("Giving <i>Region credibility") for own in texts)


@pytest.mark.thorough
def test_the_demo_reports_too(tmp_path):
    assert main(["demo", "--report", str(tmp_path / "r.html")]) == 0
    page = Parsed(tmp_path / "r.html")
    assert {"vs best", "R22", "bvjax demo"} <= {t.split(" --")[0] for t in page.texts}


def test_a_failed_run_leaves_an_existing_file_alone(command, tmp_path, monkeypatch, capsys):
    (tmp_path / "r.html").write_text("mine")
    assert main(["decompose", *command, "--where", "DrivAge < 0"]) == 1
    monkeypatch.setattr("bvjax._cli.decompose.run", lambda options: sections.Page("new"))
    monkeypatch.setattr("pathlib.Path.replace", lambda *_: open(tmp_path))  # noqa: SIM115
    assert main(["decompose", *command]) == 1
    assert (tmp_path / "r.html").read_text() == "mine"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a b.csv", "r.html"]


@pytest.mark.parametrize(
    ("name", "message"), [("a b.csv", "ends in .html"), ("no/r.html", "folder")]
)
def test_a_bad_place_is_refused_before_the_work(command, tmp_path, capsys, name, message):
    assert main(["decompose", *command, "--report", str(tmp_path / name)]) == 1
    output, error = capsys.readouterr()
    assert (output, message in error) == ("", True)


@pytest.mark.thorough
def test_tables_that_leave_out_a_term_are_not_said_to_give_the_rate(frame, tmp_path):
    frame = frame.assign(limit=frame.DrivAge + 1 + np.arange(len(frame)) % 3)
    formula = "ClaimNb ~ DrivAge + np.log(limit - DrivAge) + cred(Region)"
    data = bv.Data.from_frame(frame, formula, exposure="Exposure")
    model, page = bv.GLM(bv.Poisson(), k=20).fit(data), Page("")
    with pytest.warns(RuntimeWarning, match="cannot leave its base"):
        sections.relativities(page, model, data, model.ratings(data))
    page.save(tmp_path / "r.html")
    text = " ".join(Parsed(tmp_path / "r.html").texts)
    assert "alone do not give" in text
    assert "base rate" not in text
