"""An output's privacy record, as one page for someone who is not a specialist."""

import dataclasses
import math
import textwrap
from pathlib import Path

from _dp_io import messages
from _dp_io.privacy_record import PrivacyRecord, Shuffled
from accounting._statements import attacker_odds, finding

_WIDTH = 88
_UNITS = {
    "image": "The content of each image file.",
    "row": "The content of each row: its text, clip or vector, and its label if labels are released.",
    "person": "The content of all the {parts} of each person, taken together.",
}
# What each kind of output is, and whom its guarantee holds against.
_KINDS = {
    "adapted": ("an image classifier that was adapted to a folder of images", "has this folder"),
    "release": ("a release: noisy vectors that stand for texts, speech or embeddings", "has this file"),
    "sender": (
        "a model that turns texts, speech or embeddings into noisy vectors. The guarantee below is that of "
        "each release made with it, not of this folder",
        "has one release and this model",
    ),
    "head": (
        "a predictor that was fitted on a release, and shares the guarantee of that release",
        "has this folder and the release",
    ),
}
_RESPONSE = (
    "The mechanism is randomised response: a release holds only the class that the owner's model predicted "
    "for each row and task, which is sometimes swapped at random for another, and any randomised labels."
)
_SHUFFLING_ASSUMES = (
    "the order is secret;",
    "no ids, original order or unshuffled labels go along with the rows;",
    "every row uses the same mechanism;",
    "each person has one row;",
    "the other rows' noise is secret.",
)


def explain(path: str | Path) -> str:
    """What an output protects, from whom, the best attacker's odds and what is not covered, in plain words.

    `path` is a folder from `dp-tta adapt`, `nvdp train` or `nvdp fit`, its `privacy.json`, or a release.
    The page repeats what the record there says; it cannot tell whether that record was altered.
    """
    record, kind = finding.find(Path(path))
    what, holder = _KINDS[kind]
    about = [f"This is {what}.", *([_RESPONSE] if record.mechanism.get("name") == "response" else [])]
    page = [f"Privacy statement for {path}", _section("What it is", *about)]
    if record.private:
        page += [
            _section("What is protected", *_protected(record, kind)),
            _section(
                "From whom",
                f"From anyone who {holder}, even with unlimited computing power and knowledge of the code, "
                "its settings and all the other records. Not from whoever ran the command, who saw the data.",
            ),
            _section("The best attacker's odds", *_attack(record)),
        ]
        if record.shuffled is not None:
            page.append(_section("What shuffling adds", *_shuffling(record, record.shuffled)))
    else:
        page.append(_section("What is protected", "NOTHING. Treat it as you would treat the raw data."))
    page.append(_section("What is not covered", *(f"- {limit}" for limit in record.not_covered)))
    if (training := record.training) and training.private:
        page.append(
            _section(
                "The rows that the model was trained on",
                f"The weights have a guarantee of their own. {_figures(training)}",
                _attack(training)[0],
                *(f"- Not covered: {limit}" for limit in training.not_covered),
            )
        )
    return "\n\n".join(page)


def _protected(record: PrivacyRecord, kind: str) -> list[str]:
    unit = _UNITS.get(record.unit, "Each record's content.").format(
        parts="images" if kind == "adapted" else "rows"
    )
    lines = [
        f"{unit} Epsilon limits how much the output can reveal about it, and smaller is safer. Facts about "
        "the group as a whole can still be learned.",
        _figures(record),
    ]
    if record.chain:
        lines.append(f"That covers all {len(record.chain)} adaptations that led to this model.")
    if new := sum(link.new_records for link in record.chain):
        lines.append(
            f"It assumes that {new} of them used only records that no earlier one had used, as the operator "
            "declared or the operator's ledger showed."
        )
    return lines


def _figures(record: PrivacyRecord) -> str:
    """The figures that need no assumption, so not those of shuffling."""
    return f"{dataclasses.replace(record, shuffled=None).summary()} It holds whatever the data."


def _shuffling(record: PrivacyRecord, shuffled: Shuffled) -> list[str]:
    own = messages.rounded_up(record.epsilon)
    odds = min(
        attacker_odds.of_any(*shuffled).accuracy, attacker_odds.of_any(record.epsilon, record.delta).accuracy
    )
    return [
        "The release's rows were put in a random order, so that each hides among the others. The file as a "
        f"whole has epsilon {messages.rounded_up(shuffled.epsilon)}, delta {shuffled.delta:g}, where a row "
        f"on its own has epsilon {own}. The attacker above then guesses right at most {_percent(odds)} of "
        "the time. That assumes that:",
        *(f"- {assumption}" for assumption in _SHUFFLING_ASSUMES),
        "If any of these fails, rely on the figures of the sections above. Shuffling covers this release "
        f"only, and a ledger is still charged the row's own epsilon of {own}.",
    ]


def _attack(record: PrivacyRecord) -> list[str]:
    gaussian = record.mechanism.get("name") == "gaussian" and "label_epsilon" not in record.mechanism
    if gaussian and record.epsilon > 0 and record.delta > 0:
        odds = attacker_odds.of_gaussian(record.epsilon, record.delta)
    else:
        odds = attacker_odds.of_any(record.epsilon, record.delta)
    lines = [
        f"An attacker who knows that one {record.unit}'s data is one of two equally likely things guesses "
        f"right at most {_percent(odds.accuracy)} of the time. Tossing a coin gives 50%.",
        f"A test for one of the two that is wrong about the other {attacker_odds.FALSE_ALARMS:.0%} of the "
        f"time finds it at most {_percent(odds.detection)} of the time.",
    ]
    if odds.accuracy > 0.99:
        lines.append("At this epsilon, the guarantee promises little against so well informed an attacker.")
    return lines


def _percent(chance: float) -> str:
    """Rounded up, since it is an upper bound."""
    digits = 1 if chance < 0.99 else 3
    return f"{min(math.ceil(chance * 10 ** (digits + 2)) / 10**digits, 100):g}%"


def _section(title: str, *paragraphs: str) -> str:
    filled = (
        textwrap.fill(text, _WIDTH, initial_indent="  ", subsequent_indent="    " if text[0] == "-" else "  ")
        for text in paragraphs
    )
    return "\n".join([title, *filled])
