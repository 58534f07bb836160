"""The results as a Markdown table and an SVG chart."""

from dataclasses import dataclass, field
from pathlib import Path

PULSENN = "pulsenn"


@dataclass
class Row:
    title: str
    digest: str
    seconds: dict[str, float] = field(default_factory=dict)
    """The median time of a call, for each engine whose result was correct."""
    failures: dict[str, str] = field(default_factory=dict)

    def compute_speedup(self) -> float | None:
        peers = [seconds for engine, seconds in self.seconds.items() if engine != PULSENN]
        return min(peers) / self.seconds[PULSENN] if peers and PULSENN in self.seconds else None


def _format_microseconds(seconds: float | None) -> str:
    if seconds is None:
        return "failed"
    return f"{seconds * 1e6:.{1 if seconds < 100e-6 else 0}f}"


def format_table(rows: list[Row], engines: list[str], environment: str) -> str:
    lines = [
        ["Model", "SHA-256", *engines, "Against the fastest other"],
        ["---", "---", *["---:"] * (len(engines) + 1)],
    ]
    for row in rows:
        times = [_format_microseconds(row.seconds.get(engine)) for engine in engines]
        ratio = row.compute_speedup()
        lines.append([row.title, f"`{row.digest}`", *times, f"{ratio:.2f}x" if ratio else ""])
    notes = [
        f"- {engine} on {row.title}: {reason}"
        for row in rows
        for engine, reason in row.failures.items()
    ]
    parts = [
        f"Median microseconds for a call, from Python, on one thread. {environment}",
        "\n".join(f"| {' | '.join(line)} |" for line in lines),
        "\n".join(notes),
    ]
    return "\n\n".join(part for part in parts if part) + "\n"


def write_chart(rows: list[Row], engines: list[str], path: Path) -> None:
    """Each model has its own scale, which its slowest engine fills."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    colors = ["#0072b2", "#555555", "#999999", "#cccccc"]
    figure = Figure(figsize=(8, 0.8 + 0.2 * len(rows) * (len(engines) + 1)), layout="constrained")
    axes = figure.subplots()
    height = 1 / (len(engines) + 1)
    for engine_index, engine in enumerate(engines):
        times = [row.seconds.get(engine) for row in rows]
        slowest = [max(row.seconds.values(), default=1) for row in rows]
        bars = axes.barh(
            [
                index + (engine_index - (len(engines) - 1) / 2) * height
                for index in range(len(rows))
            ],
            [(time or 0) / max_time for time, max_time in zip(times, slowest, strict=True)],
            height,
            label=engine,
            color=colors[engine_index],
        )
        axes.bar_label(bars, [_format_microseconds(time) for time in times], padding=3, fontsize=8)
    axes.set_yticks(range(len(rows)), [row.title for row in rows])
    axes.set(xlim=(0, 1.1), ylim=(len(rows) - 0.5, -0.5), xticks=[])
    axes.set_title(
        "Microseconds for a call (shorter is faster; each model has its own scale)", size=10
    )
    axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=len(engines), frameon=False)
    # Text stays text, and the same figures give the same file.
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": PULSENN}):
        figure.savefig(path, metadata={"Date": None})
