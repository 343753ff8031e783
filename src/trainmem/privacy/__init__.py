"""The one rule for what of a user's may become text in a record, a log, a result or a page.

Every writer goes through the functions here. They import only the standard library, since they
also run as the user's Python starts.
"""

from trainmem.privacy.credentials import (
    MASK,
    is_credential,
    map_texts,
    masked_command,
    masked_data,
    masked_output,
    masked_settings,
)
from trainmem.privacy.output import error_text, shareable_output, traceback_text
from trainmem.privacy.source_lines import masked_source, parsed
from trainmem.privacy.strings import (
    Rule,
    allow,
    allowed,
    is_spelled,
    looks_like_a_name,
    read_source,
    respelled,
    shown,
    shown_data,
    shown_key,
    shown_name,
    stand_in,
    without_odd_names,
)

__all__ = [
    "MASK",
    "Rule",
    "allow",
    "allowed",
    "error_text",
    "is_credential",
    "is_spelled",
    "looks_like_a_name",
    "map_texts",
    "masked_command",
    "masked_data",
    "masked_output",
    "masked_settings",
    "masked_source",
    "parsed",
    "read_source",
    "respelled",
    "shareable_output",
    "shown",
    "shown_data",
    "shown_key",
    "shown_name",
    "stand_in",
    "traceback_text",
    "without_odd_names",
]
