"""Writing the study's figures and tables."""

import matplotlib.pyplot as plt

BLUE, ORANGE, GREY = "#1f5fa8", "#d1691a", "#777777"


class Report:
    """A folder of results. With `quick`, sizes shrink to a smoke test."""

    def __init__(self, folder, quick):
        self.folder, self.quick, self.verdicts = folder, quick, []
        folder.mkdir(parents=True, exist_ok=True)

    def size(self, full, least):
        return least if self.quick else full

    def axes(self, columns=1):
        return plt.subplots(1, columns, figsize=(4.4 * columns + 0.8, 3.6), layout="constrained")

    def figure(self, name, figure):
        for ax in figure.axes:
            ax.grid(alpha=0.25)
            if ax.get_legend_handles_labels()[0]:
                ax.legend(fontsize="small")
        figure.savefig(self.folder / f"{name}.png", dpi=100)
        plt.close(figure)

    def table(self, name, header, rows):
        lines = [header, ["---"] * len(header), *rows]
        text = "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)
        (self.folder / f"{name}.txt").write_text(text, encoding="utf-8")

    def verdict(self, claim, holds, evidence):
        self.verdicts.append([claim, "holds" if holds else "**not always**", evidence])
