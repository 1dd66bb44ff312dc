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

figure, axes = plt.subplots(-(-len(models) // 3), 3, figsize=(14, 6.4), sharey=True, layout="constrained")
for model, plot in zip(models, axes.flat, strict=False):
    own = [row for row in rows if row["model"] == model]
    for offset, (phase, (label, color)) in zip((-0.2, 0.2), PHASES.items(), strict=True):
        timed = {index + offset: row for index, row in enumerate(own) if row[f"{phase}_ms"]}
        speeds = [float(row[f"vllm_{phase}_ms"]) / float(row[f"{phase}_ms"]) for row in timed.values()]
        plot.bar_label(plot.bar(list(timed), speeds, 0.4, label=label, color=color), fmt="%.2f", fontsize=8)
    plot.axhline(1, color="black", linestyle=":", label="vLLM 0.26")
    plot.set_xticks(range(len(own)), [row["point"] for row in own])
    plot.set(title=model, xlabel="batch x prompt tokens")
for plot in axes[:, 0]:
    plot.set_ylabel("speed over vLLM's")
for plot in axes.flat[len(models) :]:
    plot.axis("off")
axes.flat[-1].legend(*axes.flat[0].get_legend_handles_labels(), frameon=False, loc="center")
figure.savefig(args.image, dpi=90)
