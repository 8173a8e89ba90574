import json
import re
import subprocess
import sys

import jax
import numpy as np
import pandas as pd
import pytest
from support import close, trees_close

import bvjax as bv
from bvjax._cli import files, summaries
from bvjax._cli.fields import Use
from bvjax._cli.main import main

FORMULA = "claims ~ age + zone"
POISSON = ["--family", "poisson", "--exposure", "years", "--replicates", "40"]
USES = dict.fromkeys(["claims", "years", "age", "zone"], Use.NUMBER)
AMOUNTS = dict.fromkeys(range(5), Use.AMOUNT)


def read(path, where=None, **uses):
    return files.File(path, USES | uses).read(where)[0]


@pytest.fixture
def frame():
    rng = np.random.default_rng(0)
    columns = {
        "claims": rng.poisson(1, 200),
        "years": rng.uniform(0.5, 2, 200).round(3),
        "age": rng.integers(18, 80, 200),
        "zone": rng.choice(["EU", "NA", "Île"], 200),
    }
    return pd.DataFrame(columns)


@pytest.fixture
def path(frame, tmp_path):
    frame.to_csv(tmp_path / "policies.csv", index=False)
    return tmp_path / "policies.csv"


@pytest.fixture
def run(capsys):
    def run(path, *options, formula=FORMULA):
        code = main(["decompose", str(path), formula, *POISSON, *options])
        return code, *capsys.readouterr()

    return run


@pytest.mark.thorough
def test_the_demo_needs_no_extra():
    script = (
        "import sys\n"
        "sys.modules.update(pandas=None, formulaic=None, pyarrow=None, matplotlib=None)\n"
        "from bvjax._cli.main import main\n"
        "assert main(['demo']) == 0 and main(['decompose', sys.executable, 'y ~ x']) == 1"
    )
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    )
    assert "Squared error" in done.stdout
    assert "Poisson deviance" in done.stdout
    assert done.stdout.count(" best") == 4
    assert re.search(r"pip install .*\[frames\]", done.stderr)


def test_the_command_equals_the_library(frame, path, run):
    figures = json.loads(run(path, "--json", "--seed", "3")[1])
    split_key, key = jax.random.split(jax.random.key(3))
    source = bv.Bootstrap(*bv.Data.from_frame(frame, FORMULA, exposure="years").split(split_key))
    expected = bv.decompose(bv.GLM(bv.Poisson()), source, key=key, replicates=40)
    close([figures["variance"], figures["se"]["total"]], [expected.variance, expected.se.total])
    assert (figures["bias2"], figures["replicates"], figures["failed"]) == (None, 40, 0)
    assert "bias² + noise" in run(path)[1]


def test_parquet_equals_csv(frame, path, run):
    frame.to_parquet(path.with_suffix(".parquet"))
    trees_close(*(json.loads(run(p, "--json")[1]) for p in (path, path.with_suffix(".parquet"))))


@pytest.mark.thorough
def test_a_truth_gives_all_three_terms_and_a_sweep_each_setting(path, run):
    options = ["--truth", FORMULA, "--sweep", "penalty=0,1e9", "--where", "age > 20", "--json"]
    figures = json.loads(run(path, *options, formula="claims ~ age")[1])
    close(np.add(figures["noise"], figures["explainable"]), figures["total"])
    assert figures["settings"] == [{"penalty": 0}, {"penalty": 1e9}]
    assert figures["variance"][1] < figures["variance"][0]
    assert figures["bias2"][0] > 4 * figures["se"]["bias2"][0]  # the zones are left out


@pytest.mark.thorough
def test_a_separated_level_is_named(frame, path, run):
    frame.assign(claims=frame.claims * (frame.zone != "NA")).to_csv(path, index=False)
    code, _, error = run(path)
    assert code == 1
    assert "SEPARATED" in error
    assert "zone[T.NA]" in error


def test_a_thin_level_is_named(frame, path, run):
    few = frame.claims * ((frame.zone != "EU") | (frame.index < 12))
    frame.assign(claims=few).to_csv(path, index=False)
    assert re.search(r"thin levels: zone\[EU\] \(\d+ of \d+ rows are 0\)\.", run(path)[1])


@pytest.mark.parametrize(
    "options",
    [
        {"sep": ";", "decimal": ","},
        {"sep": "\t"},
        {"sep": "\t", "decimal": ","},
        {"decimal": ","},
        {"encoding": "utf-8-sig", "lineterminator": "\r\n"},
        {"lineterminator": "\n\n"},
        {"quoting": 1},
    ],
    ids=str,
)
def test_files_as_people_save_them(frame, path, options):
    frame.to_csv(path, index=False, **options)
    rows = read(path)
    assert rows.zone.tolist() == frame.zone.tolist()
    close(rows.drop(columns="zone"), frame.drop(columns="zone"))


@pytest.mark.parametrize(
    "title", ["Policies\n\n", "sep=,\n", "Claims, years; and\n\n,,,\nMay,,,\n"]
)
@pytest.mark.parametrize("newline", ["\n", "\r"])
def test_a_title_is_passed_over_and_counted(frame, path, run, title, newline):
    clean = read(path)
    path.write_text(title + path.read_text("utf-8"), "utf-8", newline=newline)
    rows = read(path)
    pd.testing.assert_frame_equal(rows.set_index(rows.index - title.count("\n")), clean)


def test_another_encoding_can_be_named(frame, path):
    frame.to_csv(path, index=False, sep="\t", encoding="utf-16")
    assert files.File(path, USES, encoding="utf-16").read()[0].zone.tolist() == frame.zone.tolist()


def test_a_workbook_equals_its_csv(frame, path, run):
    book = path.with_suffix(".xlsx")

    def save(*sheets):
        with pd.ExcelWriter(book, engine="openpyxl") as writer:
            pd.DataFrame({"Notes": ["none"]}).to_excel(writer, sheet_name="Cover")
            for sheet in sheets:
                frame.to_excel(writer, sheet_name=sheet, index=False, startrow=2, startcol=1)
                writer.sheets[sheet]["A1"] = "Policies"

    save("2025")
    assert run(book, "--json")[1] == run(path, "--json")[1] != ""
    assert read(book).index[0] == 4
    save("2025", "2026")
    assert "2025, 2026. Choose with --sheet" in run(book)[2]
    assert run(book, "--sheet", "2026")[0] == 0


@pytest.mark.thorough
def test_a_name_with_spaces_needs_backticks(frame, path, run):
    expected = run(path, "--json")[1]
    frame.rename(columns={"age": "Âge moyen"}).to_csv(path, index=False)
    assert "backticks" in run(path, formula="claims ~ Âge moyen + zone")[2]
    found = run(path, "--json", formula="claims ~ `Âge moyen` + zone")[1]
    close(json.loads(found)["total"], json.loads(expected)["total"])


def test_text_that_is_left_out_does_not_make_a_factor(frame, path):
    path.write_text(path.read_text("utf-8") + "1,1,unknown,Asia\n", "utf-8")
    close(read(path, "zone != 'Asia'").age, frame.age)


def test_points_beside_decimal_commas_are_ambiguous(path, run):
    path.write_text("claims;years;age;zone\n1;0,5;1.234;a\n2;1;2.500;b\n")
    assert "'age' looks numeric, but has no plain number in lines 2 ('1.234')" in run(path)[2]
    path.write_text("claims;years;age;zone\n1;1;1.234;a\n2;1;250;b\n")
    assert "--decimal" in run(path)[2]
    close(files.File(path, USES, decimal=".").read()[0].age, [1.234, 250])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("1,1,NA,EU", "'age' has no value in line 202"),
        ("1,1,30,", "'zone' has no value in line 202"),
        ('1,1,"30,5",EU', "'age' looks numeric, but has no plain number in line 202 ('30,5')"),
        ("1,1,thirty,EU", "line 202 ('thirty')"),
        ("-1,1,30,EU", "claims / years must be finite and at least 0, but is not in line 202"),
        ("1,-1,30,EU", "'years' is missing, negative or infinite in line 202"),
        ("1,0,30,EU", "exposure 'years' is, in line 202"),
        ("1,1,30,EU,extra", "line 202"),
    ],
)
def test_a_bad_line_is_named(path, run, line, message):
    path.write_text(path.read_text("utf-8") + line + "\n", "utf-8")
    code, output, error = run(path)
    assert (code, output) == (1, "")
    assert message in error


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--weight", "wieght"], "no column 'wieght'"),
        (["--family", "tweedie"], "needs --power"),
        (["--power", "1.5"], "takes no --power"),
        (["--sweep", "penalty"], "penalty=1,10,100"),
        (["--where", "agee > 3"], "agee"),
        (["--where", "age > 300"], "no row"),
        (["--where", "years > 0 & `age` != '30'"], "'age' holds numbers"),
        (["--where", "zone not in [1, 2]"], "'zone' holds text"),
        (["--truth", "age ~ zone"], "formula's response"),
        (["--against", "cred(zone)", "--k", "zone=5,zome=9"], "'zome', which no formula"),
        (["--where", "zone != -1"], "'zone' holds text"),
        (["--where", "zone >= '01/01/2020'"], "compared as text"),
        (["--sheet", "2025"], "takes no --sheet"),
        (["--penalty", "1", "--sweep", "penalty=1,2"], "not both"),
        (["--sweep", "penalty=1", "--sweep", "penalty=2"], "twice"),
        (["--replicates", "1"], "at least 2"),
        (["--penalty", "-1"], "`penalty` must be"),
    ],
)
def test_a_bad_option_is_named(path, run, options, message):
    code, _, error = run(path, *options)
    assert code == 1
    assert message in error


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("absent.csv", None, "There is no file"),
        ("empty.csv", b"", "Cannot read empty.csv"),
        ("sorted.csv", b"1,1,1\nclaims,years,age\n1,1,1\n", "line 1 is too full for a title"),
        ("summed.csv", b"claims,years,age,zone\n1,1,1,a\n1,1,1,Total\n", "in line 3 ('Total')"),
        ("spelt.csv", b"Policies\nclaims;years;Ages;zone\n1;1;1;a\n", "Did you mean 'Ages'?"),
        ("ditto.csv", b'claims,years,age,zone,who\n1,1,1,a,"\n1,1,1,a,"\n', "quote in line 2"),
        (
            "gaps.csv",
            b"claims,years,age,zone\n" + b"1,1,NA,a\n" * 3 + b'1,1,"1,250",a\n',
            "looks numeric",
        ),
        ("tabs.csv", b"claims\tyears\tage\tzone\tz\n1\t1\t1.250\ta\t0,5\n", "looks numeric"),
        ("semi.csv", b"claims;years;age;zone;z\n1;1;1,250;a;0.5\n", "looks numeric"),
        ("codes.csv", b'claims,years,age,zone,z\n1,1,"1,250",a,"1,2"\n', "looks numeric"),
        ("text.xlsx", b"claims\n1\n", "Cannot read text.xlsx as a workbook"),
        ("header.csv", b"claims,years,age,zone\n", "no rows"),
        (
            "twice.csv",
            b"claims,years,age,zone,age\n1,1,1,a,2\n",
            "Several columns are called 'age'",
        ),
        ("latin.csv", "claims,zone\n1,Île\n".encode("latin-1"), "not UTF-8"),
        ("text.parquet", b"claims\n1\n", "Cannot read text.parquet as Parquet"),
    ],
)
def test_a_bad_file_is_named(tmp_path, run, name, content, message):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    code, _, error = run(tmp_path / name)
    assert code == 1
    assert message in error


@pytest.fixture
def rated(tmp_path):
    rng, rows = np.random.default_rng(0), 3000
    town = np.r_[rng.integers(8, size=rows - 40), 8 + np.arange(40) // 2]
    frame = pd.DataFrame({"town": town, "<b>": rng.choice(["x\x1b[2J", "y"], rows), "years": 1.0})
    frame.assign(claims=rng.poisson(0.5 * np.exp(np.sin(town)))).to_csv(tmp_path / "t.csv")
    return tmp_path / "t.csv"


@pytest.mark.thorough
def test_tune_reports_what_the_library_finds(rated, capsys):
    formula = "claims ~ cred(town) + cred(`<b>`)"
    command = ["tune", str(rated), formula, "--family", "poisson", "--exposure", "years"]
    assert main([*command, "--json"]) == 0
    figures = json.loads(capsys.readouterr().out)
    split_key, key = jax.random.split(jax.random.key(0))
    train, test = bv.Data.from_frame(pd.read_csv(rated), formula, exposure="years").split(split_key)
    found = bv.tune(bv.GLM(bv.Poisson()), bv.KFold(train), "k", key=key)
    close([figures["k"]["town"], figures["risk"]], [found.learner.k["town"], found.risk])

    def deviance(learner):
        return bv.Poisson().deviance(test.y, learner.fit(train).predict(test.x)).mean()

    town, model = figures["factors"]["town"], found.learner.fit(train)
    close(town["z"], model.summary(train).z["town"], 1e-7)
    close(town["relativities"], np.exp(model.effects["town"]), 1e-7)
    without = deviance(found.learner.replace(terms=["cred(<b>)"]))
    close(town["gain_over_ignoring"], without - deviance(found.learner), 1e-6)
    assert town["gain_over_ignoring"] > 4 * town["se"]["gain_over_ignoring"]

    assert main(command) == 0
    printed = capsys.readouterr().out
    assert re.search(r"town +28 .*infinite", printed)
    assert "relativity" in printed
    assert "\x1b" not in printed


@pytest.mark.thorough
def test_k_is_given_swept_or_tuned(rated, run):
    def figures(*options):
        return json.loads(run(rated, "--json", *options, formula="claims ~ cred(town)")[1])

    tuned = figures()
    k = tuned["k"]["town"]
    close(figures("--k", f"town={k}")["variance"], tuned["variance"])
    close(figures("--sweep", f"k={k},1e5")["total"][0], tuned["total"])
    assert "Write 50" in run(rated, "--k", "much", formula="claims ~ cred(town)")[2]
    assert "has none" in run(rated, "--k", "5", formula="claims ~ town")[2]
    assert main(["tune", str(rated), "claims ~ town"]) == 1


@pytest.mark.thorough
def test_full_trust_in_a_gaussian_level_costs_a_finite_amount(tmp_path, capsys):
    rng = np.random.default_rng(8)
    frame = pd.DataFrame({"a": rng.choice(["007", "010"], 200)})
    frame.assign(y=30 * (frame.a == "007") + rng.normal(size=200)).to_csv(tmp_path / "t.csv")
    assert main(["tune", str(tmp_path / "t.csv"), "y ~ cred(a)", "--json"]) == 0
    factor = json.loads(capsys.readouterr().out)["factors"]["a"]
    assert factor["levels"] == ["007", "010"]
    assert abs(factor["gain_over_trusting"]) < 0.01


def with_totals(frame, style):
    def total(rows):
        years = round(rows.years.sum(), 2 + (len(rows) == 1))
        return rows[:1].assign(claims=rows.claims.sum(), years=years)

    groups = [own for _, own in frame.groupby("zone")]
    below = [part for own in groups for part in (own, total(own))]
    above = [part for own in groups for part in (total(own), own)]
    parts = {"last": [frame, total(frame)], "first": [total(frame), frame], "below": below}
    parts |= {"above": above, "both": [total(frame), *below]}
    parts["middle"] = [frame[:50], total(frame), frame[50:]]
    parts["block"] = [frame, *map(total, groups), total(frame)]
    parts["uneven"] = [part for own in (frame[:1], frame[1:]) for part in (own, total(own))]
    return pd.concat(parts[style])


@pytest.mark.parametrize(
    "style", ["last", "first", "below", "above", "both", "middle", "block", "uneven"]
)
@pytest.mark.parametrize("summed", ["claims", "years"])
def test_unlabelled_totals_are_refused(frame, path, style, summed):
    with_totals(frame, style).to_csv(path, index=False)
    for where in (None, "age > 0"):
        with pytest.raises(ValueError, match=f"'{summed}' seems to hold a total"):
            read(path, where, **{summed: Use.AMOUNT})
    if style != "uneven":
        assert len(read(path, "years < 10", **{summed: Use.AMOUNT})) == len(frame)


def test_chance_sums_are_not_totals():
    rng = np.random.default_rng(0)
    for rows in (5, 20, 500) * 40:
        draws = [rng.poisson(2, rows), rng.normal(size=rows), rng.lognormal(6, 2, rows).round(2)]
        draws += [1000 * (1 + np.arange(rows) % 3), rng.integers(2, size=rows)]
        summaries.refuse_summaries(pd.DataFrame(dict(enumerate(draws))), AMOUNTS)


@pytest.mark.parametrize("rows", [6, 60, 3000])
def test_amounts_that_are_all_but_constant_are_not_totals(rows):
    ones = np.ones(rows)
    amounts = [ones, 0 * ones, 365 * ones, np.r_[1 - 1e-9, ones[1:]], ones + 1e-7 * np.arange(rows)]
    summaries.refuse_summaries(pd.DataFrame(dict(enumerate(amounts))), AMOUNTS)
    with pytest.raises(ValueError, match="a total"):
        summaries.refuse_summaries(pd.DataFrame({0: np.r_[np.ones(60), 60]}), AMOUNTS)


@pytest.mark.parametrize("places", [1, 2, 15])
@pytest.mark.parametrize("step", [1, -1])
def test_an_unlabelled_row_of_averages_is_refused(frame, path, places, step):
    averages = frame[:1].assign(**frame.mean(numeric_only=True).round(places))
    pd.concat([frame, averages][::step]).to_csv(path, index=False)
    for where in (None, "age > 30"):
        with pytest.raises(ValueError, match=f"averages.* line {202 if step == 1 else 2}"):
            read(path, where)


@pytest.mark.parametrize("places", [1, 2, 15])
@pytest.mark.parametrize("step", [1, -1])
@pytest.mark.parametrize("weight", [None, "years"])
@pytest.mark.parametrize("groups", [1, 3, 40])
def test_the_averages_of_groups_are_refused(frame, path, places, step, weight, groups):
    parts = []
    for _, group in frame.groupby(np.arange(200) * groups // 200):
        weights = group[weight] if weight else None
        means = {name: np.average(group[name], weights=weights) for name in ("claims", "age")}
        parts += [group, group[:1].assign(**means, years=group.years.mean()).round(places)]
    pd.concat(parts)[::step].to_csv(path, index=False)
    with pytest.raises(ValueError, match="averages"):
        read(path, years=Use.AMOUNT)


def test_a_label_shows_an_average_only_if_the_numbers_agree(frame, path):
    row = frame[:1].assign(zone="Average")
    pd.concat([frame, row]).to_csv(path, index=False)
    assert len(read(path)) == 201
    row = row.assign(**frame.mean(numeric_only=True).round())
    pd.concat([frame, row]).to_csv(path, index=False)
    with pytest.raises(ValueError, match="averages"):
        read(path)


def test_where_allows_repeated_names(frame, path):
    path.write_text(path.read_text("utf-8").replace("\n", ",,\n"), "utf-8")
    assert len(read(path, "age != 30")) == (frame.age != 30).sum()


def test_a_typical_row_is_not_an_average():
    rng = np.random.default_rng(0)
    for rows in (5, 20, 500) * 300:
        draws = [rng.poisson(0.1, rows), rng.normal(size=rows).round(1), np.zeros(rows)]
        draws.append(np.r_[np.resize([-1, 1], rows - 1), 0])  # the centre of an experiment
        summaries.refuse_summaries(pd.DataFrame(dict(enumerate(draws))), AMOUNTS)


def test_columns_that_move_together_are_not_averages():
    rng = np.random.default_rng(0)
    for rows in (30, 300, 3000) * 20:
        age, size = rng.integers(18, 80, rows), rng.uniform(0, 1, rows).round(2)
        rating = rng.choice(["Good", "Average", "Poor"], rows, p=[0.9, 0.02, 0.08])
        for own in ([age, 2027 - age, 12 * age], [size, 2 * size], [age // 70, rating]):
            summaries.refuse_summaries(pd.DataFrame(dict(enumerate(own))), AMOUNTS)


def test_where_tells_codes_apart(frame, path):
    codes = {"zip": np.resize(["1", "01", "001", "2"], 200), "month": np.resize(["01", "11"], 200)}
    frame.assign(**codes, part=np.resize(["1.1", "1.10"], 200)).to_csv(path, index=False)
    kept = {"zip != '01'": 150, "zip.isin(['1', '2'])": 100, "zip.str.startswith('0')": 100}
    kept |= {"zip > 1": 50, "month == 1": 100, "month == '01'": 100, "part == '1.10'": 100}
    assert {where: len(read(path, where)) for where in kept} == kept
    for where in ("zip != 1", "zip in [1]", "zip.isin([1])", "part == 1.1"):
        with pytest.raises(ValueError, match="with quotes"):
            read(path, where, part=Use.LABEL)


@pytest.mark.thorough
def test_a_converted_number_is_reported_as_one(path, run):
    said = run(path, formula="claims ~ age.astype(float) + years.map(np.log) + zone.astype(str)")[2]
    assert "age (number), zone (factor with 3 levels)" in said


def test_a_separator_may_end_each_row(frame, path):
    header, *lines = path.read_text("utf-8").splitlines()
    path.write_text("\n".join([header, *(line + "," for line in lines)]), "utf-8")
    close(read(path).age, frame.age)


@pytest.mark.parametrize("suffix", [".csv", ".parquet"])
@pytest.mark.parametrize("form", ["CHF {}00", "{} km", "{}JAN2020", "2020-{}", "0{}", "{}%"])
def test_text_that_may_be_a_number_is_refused(frame, path, run, form, suffix):
    frame = frame.assign(age=frame.age.map(form.format))
    (frame.to_csv if suffix == ".csv" else frame.to_parquet)(path.with_suffix(suffix))
    assert re.search(r"'age' looks numeric.*write C\(age\)", run(path.with_suffix(suffix))[2])


@pytest.mark.parametrize("levels", [["R1", "R22"], ["<25", "25-29", "30+"], ["1-1.5l", "(2, 3]"]])
def test_codes_and_bands_are_levels_and_the_reading_is_shown(frame, path, run, levels):
    frame.assign(zone=np.resize(levels, 200)).to_csv(path)
    assert run(path, "--replicates", "1")[2].splitlines()[0] == (
        "bvjax: read 200 rows: claims (number), years (number), age (number), "
        f"zone (factor with {len(levels)} levels)"
    )


@pytest.mark.parametrize("term", ["zone", "C(zone)", "cred(zone)"])
def test_levels_that_differ_only_in_case_are_refused(frame, path, run, term):
    frame.assign(zone=["R1", "r1"] * 100).to_csv(path)
    assert "'R1' and 'r1'" in run(path, formula=f"claims ~ {term}")[2]


def test_parquet_is_checked_as_csv_is(frame, path, run):
    faults = {
        "'zone' has no value in row 0": frame.assign(zone=["", *frame.zone[1:]]),
        "'age' looks numeric": frame.assign(age=frame.age.astype(str).astype("category")),
        "a total": with_totals(frame, "last").set_index("zone", drop=False),
    }
    for message, rows in faults.items():
        rows.to_parquet(file := path.with_suffix(".parquet"))
        assert message in run(file)[2]


def test_integers_and_booleans_are_read_as_such(path):
    path.write_text("id,urban\n202601010000000001,TRUE\n202601010000000002,false\n")
    rows = read(path, id=Use.LABEL, urban=Use.TERM)
    assert (rows.id % 10).tolist() == [1, 2]
    assert (~rows.urban).tolist() == [False, True]


@pytest.mark.parametrize("suffix", [".csv.gz", ".zip", ".csv.xz"])
def test_a_compressed_file_is_read(frame, path, suffix):
    frame.to_csv(packed := path.with_suffix(suffix), index=False)
    pd.testing.assert_frame_equal(read(packed), read(path))


def test_codes_that_are_one_number_are_not_merged_silently(frame, tmp_path, run):
    frame.assign(zone=["1.1", "1.10"] * 100).to_csv(tmp_path / "t.csv")
    assert "'1.1' and '1.10'" in run(tmp_path / "t.csv", formula="claims ~ C(zone)")[2]


@pytest.mark.parametrize("formula", ["claims ~ age", "claims ~ age + C(month)"])
def test_codes_do_not_decide_the_decimal_mark(path, run, formula):
    path.write_text("month;claims;years;age\n01.2020;1.200;1;3\n02.2020;950;1;4\n")
    assert "'claims' looks numeric" in run(path, formula=formula)[2]


@pytest.mark.parametrize(
    ("term", "reading"),
    [
        ("I(zone == '01')", "factor with 2 levels"),
        ("C(zone.str[:1])", "factor with 2 levels"),
        ("C(zone > 6)", "number"),
        ("I(zone * (age.astype('str') == '30'))", "number"),
    ],
)
def test_codes_are_read_as_the_formula_uses_them(frame, path, run, term, reading):
    frame.assign(zone=["01", "12"] * 100).to_csv(path)
    error = run(path, "--replicates", "1", formula=f"claims ~ {term}")[2]
    assert f"zone ({reading})" in error
    assert "at least 2" in error  # the formula was accepted


def test_a_byte_order_mark_is_no_part_of_a_name(frame, path):
    frame.to_csv(path, index=False, encoding="utf-8-sig")
    close(files.File(path, USES, encoding="utf-8").read()[0].claims, frame.claims)
