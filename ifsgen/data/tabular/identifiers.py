"""Detection of columns that identify people or records, which a model must neither learn nor reproduce.

Each `check_` function returns the reason for excluding the column, as a phrase for the user, or None to keep it.
"""

import re

import numpy as np

from ifsgen.data.limits import MIN_GROUP_SIZE

ID_NAME_PATTERN = re.compile(
    r"(?i:(.*[\W_])?(id|uuid|guid|ssn|iban)|id[\W_].*|idx|index|row|#|unnamed: \d+|__index_level_\d+__)"
    r"|.*[a-z](Id|ID)"  # camel case, as in userId
)
PERSONAL_DATA_NAME_PATTERN = re.compile(
    r"(?i)((first|last|full|given|family|middle|maiden|sur|fore|user|customer|client|patient|employee|student|contact)"
    r"[\W_]?name|(.*[\W_])?(e-?mail|(tele)?phone|address|passport)([\W_]?(address|number|no))?"
    r"|(account|card|customer|patient|employee|policy|serial)[\W_]?(number|no))"
)
PERSON_NAME_PATTERN = re.compile(r"(?i)name|user|customer|client|patient|employee|student|person")
IDENTIFYING_VALUE_PATTERN = re.compile(
    r"[^@\s]+@[^@\s]+\.\w+"  # email address
    r"|https?://\S+"  # URL
    r"|[\da-fA-F-]{32,}"  # UUID or hash
    r"|\+?[\d ()-]{10,}"  # phone number
    r"|\d+(\.\d+){3}"  # IPv4 address
)

MIN_COUNTER_LENGTH = 20  # fewer integers may be consecutive by chance
MAX_SMALL_CATEGORY_LEVELS = 20  # a column with so few distinct values is a category, such as a model of phone
MAX_MEAN_LABEL_LENGTH = 80  # characters; longer values are free text
# The leading values suffice to test these properties of a column.
INTEGER_SAMPLE_SIZE = 64
LABEL_SAMPLE_SIZE = 200


def check_column_name(name: str | None, is_first_column: bool) -> str | None:
    """Detect an index or an ID by its `name`, which is None if the table has no header."""
    if name == "" and is_first_column:
        return "an unnamed index"
    if name and ID_NAME_PATTERN.fullmatch(name):
        return "an ID"
    return None


def check_numeric_column(name: str | None, values: np.ndarray) -> str | None:
    """Detect a row counter, or integers such as phone numbers, in a column of finite `values`."""
    if len(values) < MIN_COUNTER_LENGTH or (values[:INTEGER_SAMPLE_SIZE] % 1 != 0).any():
        return None
    if (np.diff(np.sort(values)) == 1).all():
        return "a row counter"
    if name and PERSONAL_DATA_NAME_PATTERN.fullmatch(name) and len(np.unique(values)) > MAX_SMALL_CATEGORY_LEVELS:
        return "an ID"
    return None


def check_categorical_column(name: str | None, labels: list[str], counts: np.ndarray) -> str | None:
    """Detect IDs, personal data or free text in a column of labels.

    Args:
        name: The column's name, or None if the table has no header.
        labels: The column's distinct values.
        counts: The number of rows that have each label, of shape `(len(labels),)`.
    """
    rare_row_count = counts[counts < MIN_GROUP_SIZE].sum()
    if rare_row_count > counts.sum() / 2:
        return "IDs or free text"
    if name and PERSONAL_DATA_NAME_PATTERN.fullmatch(name) and len(labels) > MIN_GROUP_SIZE:
        return "personal data"

    sample = labels[:LABEL_SAMPLE_SIZE]
    if sum(bool(IDENTIFYING_VALUE_PATTERN.fullmatch(label)) for label in sample) > len(sample) / 2:
        return "IDs"

    if len(labels) <= MAX_SMALL_CATEGORY_LEVELS:
        return None
    if name and PERSON_NAME_PATTERN.fullmatch(name):
        return "IDs"
    if sum(map(len, sample)) > MAX_MEAN_LABEL_LENGTH * len(sample):
        return "free text"
    return None
