"""Draws docs/quality.csv: Granite's KL divergence against its size, for our settings and llama.cpp's types."""

import argparse
import csv

import matplotlib.pyplot as plt

SERIES = {
    "calibrated": ("torch_marlin, calibrated", "#0058A8", "o"),
    "plain": ("torch_marlin, without calibration", "#56B4E9", "s"),
    "llama.cpp": ("llama.cpp, with an importance matrix", "#E69F00", "^"),
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("csv")
parser.add_argument("image")
args = parser.parse_args()
with open(args.csv, newline="") as file:
    rows = list(csv.DictReader(file))

figure, plot = plt.subplots(figsize=(8, 4.6), layout="constrained")
for series, (label, color, marker) in SERIES.items():
    own = [row for row in rows if row["series"] == series]
    points = [(float(row["bits"]), float(row["kl"])) for row in own]
    line = ":" if series == "llama.cpp" else ""
    plot.plot(*zip(*points, strict=True), marker=marker, linestyle=line, color=color, label=label)
    for row, point in zip(own, points, strict=True):
        offset = (-6, -3) if row["side"] == "left" else (6, -3)
        alignment = "right" if row["side"] == "left" else "left"
        plot.annotate(row["label"], point, xytext=offset, textcoords="offset points", ha=alignment, fontsize=8)
ticks = [0.02, 0.03, 0.05, 0.1, 0.2, 0.5]
plot.set(xlabel="bits a weight, over the whole model", ylabel="KL divergence from bf16", yscale="log", xlim=(2.9, 5.7))
plot.set_yticks(ticks, [str(tick) for tick in ticks])
plot.minorticks_off()
plot.legend(frameon=False, loc="lower left")
figure.savefig(args.image, dpi=90)
