"""The model that a run starts from, if that was itself adapted."""

from pathlib import Path

from _dp_io import hub, messages, privacy_record
from _dp_io.privacy_record import PrivacyRecord
from accounting._shared import Admission, chains
from tta_jax.models._classifier import Classifier
from tta_jax.models._loading import home_of

LIVE = "live"  # a service's name in the ledger


def read(classifier: Classifier, unit: str) -> PrivacyRecord | None:
    """The model's privacy record, if it has one. Raises if a run per `unit` cannot be composed with it."""
    if (model := classifier._source) is None:
        return None
    parent: PrivacyRecord | None
    if classifier._own_record:  # a `privacy.json` beside it may be that of a file which it has replaced
        parent = PrivacyRecord.from_dict(classifier._own_record, source=Path(model))
    else:
        parent = _beside(model)
        if classifier._own_record is not None:
            messages.warn(
                f"{model} was saved from Python; the epsilon reported here leaves out what that cost"
            )
    if parent and parent.private:
        chains.check_parent(parent, unit, source=model)
    return parent


def _beside(model: str | Path) -> PrivacyRecord | None:
    path, sure = hub.look_for(home_of(model), privacy_record.FILE_NAME)
    if not sure:
        messages.warn(
            f"the Hub cannot be asked whether {model} has a {privacy_record.FILE_NAME}; if it was itself "
            "adapted, the epsilon reported here leaves that out"
        )
    return None if path is None else PrivacyRecord.read(path.parent)


def records_are_new(
    parent: PrivacyRecord, admission: Admission, *, declared: bool, model: str | Path | None
) -> bool:
    """Whether none of this run's records was used to make `parent`, by the ledger or as `declared`."""
    if not parent.private:
        messages.warn(f"{model} was adapted without a guarantee, so the new model has none either")
        return False
    run_ids = [link.run_id for link in chains.links(parent)]
    if claim := admission.claim:
        reused = claim.shares_records_with(run_ids)
        if reused and declared:
            raise ValueError(f"the ledger shows that {model} has used some of these; leave out --new-records")
        if not claim.ledger_has_all(run_ids):
            messages.warn(
                f"the ledger lacks a run that made {model}, so budgets do not count what that run cost"
            )
        elif not reused:
            if LIVE not in claim.commands_of(run_ids):
                return True
            # The ledger has a service's ids but not its files, so it cannot recognise one under its path.
            if not declared:
                messages.warn(
                    f"{model} was adapted in a service, which may have used these images under other ids; "
                    "its cost adds to this run's, unless --new-records declares that it used none of them"
                )
            return declared
    if not declared:
        messages.warn(
            f"{model} was itself adapted, and its cost adds to this run's, unless --new-records declares, "
            "or a ledger shows, that it used none of these records"
        )
    return declared
