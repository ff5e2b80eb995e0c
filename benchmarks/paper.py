"""The three small experiments of the HCM paper, through `hcm_monitor.nn`.

    python benchmarks/paper.py [curves] [moons] [digits] [--figures docs]

Each prints Markdown tables and draws a figure. All run on one thread, from fixed seeds.
"The authors' code" is github.com/Abandoned-Puppy/HCM; docs/nn.md says where we differ from it.
"""

import argparse
import time
from pathlib import Path

import paper_curves
import paper_digits
import paper_moons
import torch
from matplotlib import rcParams
from matplotlib.backends.backend_agg import FigureCanvasAgg
from PIL import Image
from tables import markdown

EXPERIMENTS = {"curves": paper_curves.run, "moons": paper_moons.run, "digits": paper_digits.run}
STYLE = {
    "figure.dpi": 110,
    "figure.constrained_layout.use": True,
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}


def save(figure, path):
    """With a palette, a PNG is a third of the size."""
    pixels, size = FigureCanvasAgg(figure).print_to_buffer()
    image = Image.frombytes("RGBA", size, pixels).convert("RGB")
    image.quantize(256, Image.Quantize.MEDIANCUT).save(path, optimize=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", help=f"of {', '.join(EXPERIMENTS)}; by default all")
    parser.add_argument("--figures", type=Path, default=Path(__file__).parents[1] / "docs")
    args = parser.parse_args()
    if unknown := set(args.names) - set(EXPERIMENTS):
        parser.error(f"no experiment is named {', '.join(sorted(unknown))}")
    torch.set_num_threads(1)
    rcParams.update(STYLE)
    args.figures.mkdir(parents=True, exist_ok=True)
    for name in args.names or EXPERIMENTS:
        start = time.process_time()
        tables, figure = EXPERIMENTS[name]()
        save(figure, args.figures / f"nn_{name}.png")
        print(f"## {name} ({time.process_time() - start:.0f} s of CPU)\n")
        for table in tables:
            print(f"{markdown(table, '.2f')}\n")


if __name__ == "__main__":
    main()
