"""Word error rate of Whisper in the `ane` layout. Prints one line of JSON for each format.

    python -m benchmarks.transcription FOLDER SOURCE [FORMAT ...]

espeak-ng says the sentences, none of which is calibrated on. The format `none` is the float model.
"""

import json
import subprocess
import sys
from pathlib import Path

import pippin
from pippin.compression.tasks import same_texts

SPEECH = {
    "en-us": "The library will be closed on Monday while the roof is repaired. Please return your"
    " books to the box beside the front door. My sister teaches music at a small school near the"
    " river, and every spring her students give a concert for their parents. Last year it rained so"
    " hard that nobody could hear the piano.",
    "en-gb": "Turn left at the second bridge and follow the road until you reach the station."
    " Scientists have found that bees can recognize human faces and remember them for several days."
    " Before you plug in the machine, make sure that the water tank is full and the filter is"
    " clean.",
    "en-us+f3": "We had planned to leave early, but the car would not start, so we borrowed"
    " bicycles from the neighbors. The doctor told him to drink more water and get plenty of sleep."
    " Prices of wheat and coffee fell sharply this week after a better harvest than expected.",
}


def main(folder, source, *formats):
    folder = Path(folder, source.rpartition("/")[2])
    folder.mkdir(parents=True, exist_ok=True)
    clips = [folder / f"{voice}.wav" for voice in SPEECH]
    for clip, (voice, text) in zip(clips, SPEECH.items(), strict=True):
        subprocess.run(["espeak-ng", "-v", voice, "-s", "150", "-w", clip, text], check=True)
    for format in formats or ("none", "palette6", "palette4"):
        path = folder / f"{format}.mlpackage"
        report = pippin.convert(source, path=path, layout="ane", compress=format, verify=False)
        model = pippin.load_lm(path, backend="portable")
        heard = [model.transcribe(clip, language="en").text for clip in clips]
        score = same_texts(list(SPEECH.values()), heard)
        figures = {"format": format, "mb": round(report.size_bytes / 1e6, 1), "heard": heard}
        print(json.dumps(figures | {"word_errors": score.text}), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
