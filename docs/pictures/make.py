"""Makes the manual's pictures from simulated data. It needs the train and test extras, and Chromium on the PATH.

The optional argument is a directory that caches the model, so that the next run does not train again.
"""

import io
import shutil
import subprocess
import sys
import tempfile
from html import escape
from pathlib import Path
from urllib.parse import urlencode
from urllib.request import ProxyHandler, build_opener

import numpy as np
from matplotlib.figure import Figure
from PIL import Image
from playwright.sync_api import Page, sync_playwright

from mskacnn import Bearing, Server
from mskacnn.recordings import Recording, write_tdms
from mskacnn.signals import compute_envelope_spectrum
from mskacnn.simulation import Part, Rig, simulate

PICTURES = Path(__file__).resolve().parent
RPM, RATE_HZ = 1800, 25_600
RIG = Rig.draw(Bearing.named("6205"), rpm=RPM, sample_rate_hz=RATE_HZ)
INK, FAINT, BLUE, PASS, FAIL, RETEST = "#1c2430", "#5c6775", "#1d5a96", "#17753c", "#c0262d", "#9a6200"
BOX_HEIGHT = 64


def render_box(x: int, y: int, width: int, title: str, note: str = "", fill: str = "") -> str:
    title_color, note_color = ("#fff", "#fff") if fill else (INK, FAINT)
    middle = x + width // 2
    return (
        f'<rect x="{x}" y="{y}" width="{width}" height="{BOX_HEIGHT}" rx="8" fill="{fill or "#f4f6f9"}" '
        f'stroke="{fill or FAINT}"/>'
        f'<text x="{middle}" y="{y + (27 if note else 38)}" font-size="16" font-weight="bold" fill="{title_color}">'
        f"{escape(title)}</text>" + (render_label(middle, y + 48, note, note_color) if note else "")
    )


def render_label(x: int, y: int, text: str, color: str = FAINT) -> str:
    return f'<text x="{x}" y="{y}" font-size="13" fill="{color}">{escape(text)}</text>'


def render_arrow(path: str) -> str:
    return f'<path d="{path}" fill="none" stroke="{FAINT}" stroke-width="2" marker-end="url(#tip)"/>'


def write_diagram(name: str, width: int, height: int, shapes: list[str]) -> None:
    """Write `shapes` as an SVG with a white background, so that it is legible on a dark page too."""
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}" '
        'font-family="Segoe UI, Helvetica, Arial, sans-serif" text-anchor="middle">',
        '<marker id="tip" viewBox="0 0 10 10" refX="9" refY="5" markerWidth="5" markerHeight="5" orient="auto">'
        f'<path d="M0 0L10 5L0 10z" fill="{FAINT}"/></marker>',
        f'<rect width="{width}" height="{height}" rx="10" fill="#fff"/>',
        *shapes,
        "</svg>\n",
    ]
    (PICTURES / name).write_text("\n".join(lines), "utf-8", newline="\n")


def draw_chain() -> None:
    shapes = [
        render_box(20, 20, 180, "Good parts", "recorded on your rig"),
        render_arrow("M200 52H238"),
        render_box(240, 20, 180, "commission", "learns what is normal", BLUE),
        render_arrow("M420 52H458"),
        render_box(460, 20, 180, "Model", "network and limits"),
        render_arrow("M640 52H678"),
        render_box(680, 20, 180, "score", "judges files, writes a report", BLUE),
        render_arrow("M550 84V138"),
        render_box(20, 140, 180, "Station", "your VI in LabVIEW"),
        render_arrow("M200 162H458"),
        render_label(330, 154, "the samples of each part"),
        render_arrow("M460 182H202"),
        render_label(330, 200, "pass, fail, retest or error"),
        render_box(460, 140, 180, "serve", "judges each part", BLUE),
        render_arrow("M640 172H678"),
        render_box(680, 140, 180, "Live page", "for operator and shift"),
        render_arrow("M550 204V258"),
        render_box(460, 260, 180, "Journal", "every attempt, with samples"),
        render_arrow("M640 292H678"),
        render_box(680, 260, 180, "audit, drift, gauge", "yields, alarms, studies", BLUE),
        render_arrow("M460 292H422"),
        render_box(240, 260, 180, "confirm, relearn", "improve the model", BLUE),
        render_label(110, 288, "Blue boxes are"),
        render_label(110, 305, "mskacnn commands."),
    ]
    write_diagram("chain.svg", 880, 344, shapes)


def draw_verdict() -> None:
    questions = [
        (
            "Is the signal invalid, or the speed wrong?",
            "It is clipped, interrupted or too weak, for example.",
            "retest",
        ),
        ("Is there a clear fault, or a value outside your limit?", "Your limit replaces the learned one.", "fail"),
        ("Is anything missing?", "Samples were lost, the test was too short, or a channel is a copy.", "retest"),
        (
            "Is a lasting value far past its learned limit?",
            "That is twice as far from good parts as the limit.",
            "fail",
        ),
        ("Is a value past a learned limit?", "That is too much for a pass, but too little to fail the part.", "retest"),
    ]
    shapes, y = [], 20
    for question, note, verdict in questions:
        shapes += [
            render_box(20, y, 500, question, note),
            render_arrow(f"M520 {y + 32}H588"),
            render_label(552, y + 24, "yes"),
            render_box(590, y, 110, verdict, fill=FAIL if verdict == "fail" else RETEST),
            render_arrow(f"M270 {y + BOX_HEIGHT}v28"),
            render_label(290, y + 82, "no"),
        ]
        y += 94
    write_diagram("verdict.svg", 720, y + 84, [*shapes, render_box(215, y, 110, "pass", fill=PASS)])


def write_png(name: str, png: bytes) -> None:
    """Write `png` with a 256-colour palette, which makes the file about a third as large."""
    picture = Image.open(io.BytesIO(png)).convert("RGB")
    picture.quantize(256, Image.Quantize.MAXCOVERAGE, dither=Image.Dither.NONE).save(PICTURES / name, optimize=True)


def plot_fault_lines() -> None:
    figure = Figure(figsize=(9, 4.4), layout="constrained")
    axes = figure.subplots(2, 2, sharex="col", sharey="col", width_ratios=(2, 3))
    parts = {"Good bearing": Part("normal"), "Damaged outer race": Part("outer_race", fault_db=16)}
    for (waveform, spectrum), (title, part) in zip(axes, parts.items(), strict=True):
        samples = simulate(RIG, part, duration_s=2, seed=1)
        shown = samples[: round(0.06 * RATE_HZ)]
        waveform.plot(np.arange(len(shown)) / RATE_HZ * 1000, shown, color=BLUE, linewidth=0.5)
        waveform.set(title=f"{title} (simulated)", ylabel="g")
        frequency_hz, amplitude = compute_envelope_spectrum(samples, RATE_HZ)
        spectrum.plot(frequency_hz / (RPM / 60), amplitude, color=BLUE, linewidth=0.8)
        spectrum.set(title="Its envelope spectrum", ylabel="g", xlim=(0, 14))
    order = RIG.bearing.fault_orders["outer_race"]
    for harmonic, text in ((1, f"fault line at\n{order:.2f} orders"), (2, "2nd harmonic"), (3, "3rd harmonic")):
        height = amplitude[abs(frequency_hz / (RPM / 60) / order - harmonic) < 0.05].max()
        spectrum.annotate(text, (harmonic * order, height), (5, 0), textcoords="offset points", color=FAIL, va="top")
    waveform.set_xlabel("time in ms")
    spectrum.set_xlabel("frequency in orders")
    png = io.BytesIO()
    figure.savefig(png, dpi=100)
    write_png("fault-lines.png", png.getvalue())


def write_part(path: Path, fault: str, seed: int, *, is_clipped: bool = False) -> Path:
    samples = simulate(RIG, Part(fault, fault_db=10), duration_s=5, seed=seed)
    if is_clipped:
        samples = samples.clip(-2 * samples.std(), 2 * samples.std())
    write_tdms(path, [Recording.from_samples(samples, RATE_HZ, channel="DE", unit="g", rpm=RPM, simulated=True)])
    return path


def run_cli(command: str, directory: Path) -> None:
    subprocess.run([sys.executable, "-m", "mskacnn", *command.split()], cwd=directory, check=True)


def save_screenshot(page: Page, name: str) -> None:
    page.evaluate(
        """() => document.body.insertAdjacentHTML("beforeend", `<div style="position: fixed; top: 0; left: 50%;
        transform: translateX(-50%); padding: 2px 12px; background: #ffe08a">Simulated data</div>`)"""
    )
    write_png(name, page.screenshot())


def capture_live_page(page: Page, model: Path, scratch: Path) -> None:
    faults = {9: "inner_race", 23: "outer_race", 55: "inner_race", 59: "outer_race"}
    with Server([model], ["http://127.0.0.1:0"], journal=scratch / "journal") as server:
        (url,) = server.endpoints
        for number in range(60):
            path = write_part(scratch / "part.tdms", faults.get(number, "normal"), number, is_clipped=number == 57)
            query = {"station": f"line-{2 - number % 2}", "serial": f"SN-{1001 + number}", "lot": "L-42"}
            build_opener(ProxyHandler({})).open(f"{url}/parts?{urlencode(query)}", path.read_bytes()).close()
        for name, address, height in (("operator.png", "/operator?station=line-1", 480), ("shift.png", "/", 720)):
            page.set_viewport_size({"width": 1100, "height": height})
            page.goto(url + address)
            save_screenshot(page, name)


def capture_report(page: Page, model: Path, scratch: Path) -> None:
    for number, fault in enumerate(("normal", "normal", "outer_race")):
        write_part(scratch / "today" / f"SN-{2001 + number}.tdms", fault, 100 + number)
    shutil.copytree(model, scratch / model.name)
    run_cli(f"score today --model {model.name} -o report.html", scratch)
    page.set_viewport_size({"width": 1250, "height": 990})
    page.goto((scratch / "report.html").as_uri())
    page.evaluate("document.querySelectorAll('details.pass').forEach(row => row.open = false)")
    save_screenshot(page, "report.png")


def main() -> None:
    draw_chain()
    draw_verdict()
    plot_fault_lines()
    with tempfile.TemporaryDirectory() as scratch, sync_playwright() as playwright:
        model = Path(sys.argv[1] if len(sys.argv) > 1 else scratch).resolve() / "kept" / "line-3"
        if not model.exists():
            rig = f"--bearing 6205 --rpm {RPM} --sample-rate {RATE_HZ}"
            model.parent.mkdir(parents=True, exist_ok=True)
            run_cli(f"simulate {rig} --faults none --parts 20 -o good-parts", model.parent)
            run_cli(f"commission {rig} --healthy good-parts -o {model.name}", model.parent)
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        capture_live_page(page, model, Path(scratch))
        capture_report(page, model, Path(scratch))


if __name__ == "__main__":
    main()
