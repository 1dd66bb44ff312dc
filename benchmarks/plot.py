"""Draws the rows of `moe.py --csv`: time against tokens, and the same time over the floor."""

import argparse
import csv

import matplotlib.pyplot as plt

LINES = {
    "torch_bf16": ("PyTorch, bf16", {"color": "#999999", "marker": "^"}),
    "marlin": ("Marlin", {"color": "#E69F00", "marker": "s"}),
    "humming": ("Humming", {"color": "#009E73", "marker": "D"}),
    "humming_grouped": ("Humming, grouped", {"color": "#CC79A7", "marker": "v"}),
    "ours": ("torch_marlin", {"color": "#0058A8", "marker": "o", "linewidth": 2.2}),
    "floor": ("floor", {"color": "black", "linestyle": ":"}),
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("csv")
parser.add_argument("image")
parser.add_argument("--title", default="")
parser.add_argument("--shapes", nargs="+", help="by default all in the file")
args = parser.parse_args()
with open(args.csv, newline="") as file:
    rows = list(csv.DictReader(file))
shapes = args.shapes or list(dict.fromkeys(row["shape"] for row in rows))

figure, axes = plt.subplots(2, len(shapes), figsize=(3 * len(shapes), 6), squeeze=False, layout="constrained")
for shape, (times, ratios) in zip(shapes, axes.T, strict=True):
    for key, (label, style) in LINES.items():
        if own := [row for row in rows if row["shape"] == shape and row.get(key)]:
            tokens = [int(row["tokens"]) for row in own]
            times.loglog(tokens, [float(row[key]) for row in own], label=label, markersize=4, **style)
            ratios.semilogx(tokens, [float(row[key]) / float(row["floor"]) for row in own], markersize=4, **style)
    times.set_title(shape)
    ratios.set(xlabel="tokens", ylim=(0.8, 5))
    for plot in (times, ratios):
        plot.set_xticks([1, 16, 256, 4096], ["1", "16", "256", "4096"])
        plot.grid(alpha=0.25)
axes[0, 0].set_ylabel("microseconds")
axes[1, 0].set_ylabel("time / floor")
axes[0, 0].legend(frameon=False, fontsize=8)
figure.suptitle(args.title)
figure.savefig(args.image, dpi=90)
