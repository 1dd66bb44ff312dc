"""Draws docs/models.csv: each point's speed over vLLM's, for a decoding step and for the prompt."""

import argparse
import csv

import matplotlib.pyplot as plt

PHASES = {"step": ("decoding step", "#0058A8"), "prefill": ("time to the first token", "#E69F00")}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("csv")
parser.add_argument("image")
args = parser.parse_args()
with open(args.csv, newline="") as file:
    rows = list(csv.DictReader(file))
models = list(dict.fromkeys(row["model"] for row in rows))

figure, axes = plt.subplots(1, len(models), figsize=(5.5 * len(models), 3.4), sharey=True, layout="constrained")
for model, plot in zip(models, axes, strict=True):
    own = [row for row in rows if row["model"] == model]
    for offset, (phase, (label, color)) in zip((-0.2, 0.2), PHASES.items(), strict=True):
        speeds = [float(row[f"vllm_{phase}_ms"]) / float(row[f"{phase}_ms"]) for row in own]
        bars = plot.bar([index + offset for index in range(len(own))], speeds, 0.4, label=label, color=color)
        plot.bar_label(bars, fmt="%.2f", fontsize=8)
    plot.axhline(1, color="black", linestyle=":", label="vLLM 0.26")
    plot.set_xticks(range(len(own)), [row["point"] for row in own])
    plot.set(title=model, xlabel="batch x prompt tokens")
axes[0].set_ylabel("speed over vLLM's, on an H100")
axes[-1].legend(frameon=False)
figure.savefig(args.image, dpi=90)
