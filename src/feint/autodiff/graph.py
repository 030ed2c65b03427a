"""A drawing of the computational graph, with a column for each depth."""

from collections.abc import Sequence
from statistics import fmean

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import FancyArrowPatch, FancyBboxPatch
from matplotlib.path import Path

from feint.autodiff.tables import node_names, node_table
from feint.autodiff.tape import Tape
from feint.core.plotting import BLUE, GREY, ORANGE, new_figure
from feint.errors import InputError

_MAX_NODES = 80
_MAX_DERIVATIVES = 4

# In inches, which are also the units of the axes.
_CHARACTER, _LINE, _PADDING = 0.08, 0.17, 0.18
_COLUMN_GAP, _ROW_GAP = 0.55, 0.25

# A node's place and a depth: its own for its box, a greater one for an edge that passes by.
Slot = tuple[int, int]


def draw_graph(tape: Tape, mode: str, inputs: Sequence[str], outputs: Sequence[str]) -> Figure:
    """Draw inputs in blue, outputs in orange and the variables between them in grey."""
    if len(tape.nodes) > _MAX_NODES:
        raise InputError(
            f"The graph has {len(tape.nodes):,} nodes, and at most {_MAX_NODES} can be drawn "
            "legibly. Trace a smaller case, or read .table."
        )
    labels = _labels(tape, mode, inputs, outputs)
    width = _PADDING + _CHARACTER * max(len(line) for lines in labels.values() for line in lines)
    height = _PADDING + _LINE * len(labels[0])
    depths = tape.depths()
    ys = _arrange(tape, depths, height)
    xs = [depth * (width + _COLUMN_GAP) for depth in range(max(depths) + 1)]

    x_limit = (-width / 2 - _PADDING, xs[-1] + width / 2 + _PADDING)
    y_limit = (min(ys.values()) - height / 2 - _PADDING, max(ys.values()) + height / 2 + _PADDING)
    figure, axes = new_figure(x_limit[1] - x_limit[0], y_limit[1] - y_limit[0])
    figure.set_layout_engine("none")
    axes.set(position=(0, 0, 1, 1), xlim=x_limit, ylim=y_limit)
    axes.set_axis_off()

    for place, node in enumerate(tape.nodes):
        x, y = xs[depths[place]], ys[place, depths[place]]
        colour = ORANGE if place in tape.outputs else BLUE if place in tape.inputs else GREY
        _draw_box(axes, (x, y), (width, height), labels[place], colour)
        parents = sorted(set(node.parents), key=lambda parent: ys[parent, depths[place] - 1])
        for rank, parent in enumerate(parents):
            stops = [
                (xs[depth], ys[parent, depth]) for depth in range(depths[parent], depths[place])
            ]
            entry = y + (rank - (len(parents) - 1) / 2) * height / 3
            _draw_edge(axes, [*stops, (x, entry)], width)
    return figure


def _labels(
    tape: Tape, mode: str, inputs: Sequence[str], outputs: Sequence[str]
) -> dict[int, list[str]]:
    table = node_table(tape, mode, inputs, outputs)
    numbers = table.drop(columns="expression")
    if len(numbers.columns) > 1 + _MAX_DERIVATIVES:
        numbers = numbers[["value"]]
    return {
        place: [
            f"{name} = {table['expression'][name]}",
            *(f"{column} {numbers[column][name]:.5g}" for column in numbers),
        ]
        for place, name in node_names(tape).items()
    }


def _arrange(tape: Tape, depths: list[int], height: float) -> dict[Slot, float]:
    """Stack each column in the order of what feeds it, with a lane for each passing edge."""
    last_use = list(depths)
    for place, node in enumerate(tape.nodes):
        for parent in node.parents:
            last_use[parent] = max(last_use[parent], depths[place])

    ys: dict[Slot, float] = {}
    for depth in range(max(depths) + 1):
        wanted = {}
        for place, node in enumerate(tape.nodes):
            if depths[place] == depth:
                wanted[place] = fmean([ys[parent, depth - 1] for parent in node.parents] or [0])
            elif depths[place] < depth < last_use[place]:
                wanted[place] = ys[place, depth - 1]
        room = {place: _ROW_GAP + (height if depths[place] == depth else 0) for place in wanted}
        top = fmean(wanted.values()) + sum(room.values()) / 2
        for place in sorted(wanted, key=wanted.__getitem__, reverse=True):
            ys[place, depth] = top - room[place] / 2
            top -= room[place]
    return ys


def _draw_box(
    axes: Axes,
    centre: tuple[float, float],
    size: tuple[float, float],
    lines: list[str],
    colour: str,
) -> None:
    (x, y), (width, height) = centre, size
    corner, style = (x - width / 2, y - height / 2), "round,pad=0,rounding_size=0.07"
    axes.add_patch(FancyBboxPatch(corner, width, height, style, fc=(colour, 0.1), ec=colour))
    for row, line in enumerate(lines):
        level = y + ((len(lines) - 1) / 2 - row) * _LINE
        font = {"family": "monospace", "size": 9, "weight": "normal" if row else "bold"}
        axes.text(x, level, line, font, ha="center", va="center_baseline", parse_math=False)


def _draw_edge(axes: Axes, stops: list[tuple[float, float]], width: float) -> None:
    """Run level through the columns, and curve only in the gaps, where no box can be."""
    points = [(stops[0][0] + width / 2, stops[0][1])]
    codes = [Path.MOVETO]
    for number, (x, y) in enumerate(stops[1:], 2):
        bend = x - width / 2 - _COLUMN_GAP * 0.6
        points += [(bend, points[-1][1]), (bend, y), (x - width / 2 - _COLUMN_GAP * 0.2, y)]
        points.append((x - width / 2 if number == len(stops) else x + width / 2, y))
        codes += [Path.CURVE4] * 3 + [Path.LINETO]
    path = Path(points, codes)
    axes.add_patch(FancyArrowPatch(path=path, arrowstyle="-|>", mutation_scale=11, color=GREY))
