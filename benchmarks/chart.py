"""The README's chart."""

from benchmarks.rows import ROWS


def draw(found, path):
    """`found` maps rows to their fastest peer and the ratio to it."""
    from matplotlib.figure import Figure

    shown = {
        name: own
        for name, own in found.items()
        if own and name[0] in "BG" and (" " not in name or name[0] == "G")
    }
    names = sorted(shown, key=lambda name: shown[name][1])
    figure = Figure((7.5, 0.32 * len(names) + 0.7), layout="constrained")
    ax = figure.subplots()
    ratios = [shown[name][1] for name in names]
    bars = ax.barh([ROWS[name].work for name in names], ratios, color="#0072B2")
    ax.bar_label(bars, ["{1:.1f}× {0}".format(*shown[name]) for name in names], padding=4)
    ax.set(
        xlim=(0, 1.35 * max(ratios)), xlabel="times as fast as the fastest peer, after compilation"
    )
    ax.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)
