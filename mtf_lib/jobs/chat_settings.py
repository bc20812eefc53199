"""A run's chat template, and the day that it takes for today."""

from datetime import date

from mtf_lib.data.chat.sources import templates_of
from mtf_lib.data.vocabulary.kinds import Vocabulary
from mtf_lib.jobs.reading_rules import latest_progress


def with_chat_settings(
    vocabulary: Vocabulary, template: str | None, model_dir: str | None
) -> Vocabulary:
    """The vocabulary with the user's `template`, if any, and the date of the run in `model_dir`.

    Some templates write the date. A run keeps that of its first day, or its data would change.
    """
    if template:
        vocabulary = vocabulary.for_chat(template, None)
    if not any("strftime_now" in text for text in templates_of(vocabulary).values()):
        return vocabulary
    progress = latest_progress(model_dir) if model_dir else None
    first_day = progress.chat_date if progress else None
    return vocabulary.for_chat(template, first_day or date.today().isoformat())
