import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from hypothesis import example, given, settings
from hypothesis import strategies as st

from vrambench.config.hydra_syntax import format_value, parse_value, split_override

PIECES = [
    *"[]{},:'\" \\0019_.-+eE/~@$=(|?*%",
    "True",
    "false",
    "NULL",
    "inf",
    "a",
    "q_proj",
    "${a.b}",
    "1e-6",
    *")\té",
    "int(",
    "str(",
    "bool(",
    "{a:",
]
VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False)
    | st.text("ab01 ,'\"\\/.-=[e_", max_size=8),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["a", "b_1"]), inner),
    max_leaves=5,
)


def parse_with_hydra(text):
    try:
        (override,) = OverridesParser.create().parse_overrides([f"key={text}"])
    except HydraException as error:
        raise ValueError from error
    if override.is_sweep_override():
        raise ValueError
    return override.value()


def outcome(parse, text):
    try:
        return repr(parse(text))
    except ValueError:
        return None


@settings(max_examples=1000)
@given(st.lists(st.sampled_from(PIECES), max_size=7).map("".join))
@example("{a: 1, b:[1, 'x' ]}")
@example("{1: a b , null: ${a\\,b}\\,}")
@example("007")
@example("1_000")
@example("sort([1, 3, 2], reverse=true)")
@example("float(value={a: ['1']})")
@example("int(range(1, 3))")
def test_any_text_is_read_or_refused_as_by_hydra(text):
    # Blanks after a closing quote or bracket are an error to Hydra, and forgiven here.
    expected = outcome(parse_with_hydra, text) or outcome(parse_with_hydra, text.rstrip(" \t"))
    assert outcome(parse_value, text) == expected


@settings(max_examples=200)
@given(VALUES)
def test_a_formatted_value_reads_back(value):
    text = format_value(value)
    assert repr(parse_value(text)) == repr(parse_with_hydra(text)) == repr(value)


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("True", True),
        ("true", True),
        ("1e-6", 1e-6),
        ('["console","wandb"]', ["console", "wandb"]),
        ("[q_proj, v_proj]", ["q_proj", "v_proj"]),
        ("/models/Qwen2.5-7B", "/models/Qwen2.5-7B"),
        ("${data.max_prompt_length}", "${data.max_prompt_length}"),
    ],
)
def test_ordinary_values(text, value):
    assert parse_value(text) == value


def test_functions_and_escapes():
    assert parse_value("int(4.0)") == 4
    assert parse_value(r"two\ words") == "two words"


@pytest.mark.parametrize(
    ("text", "reason"), [("1,2", "sweep"), ("[1,", "cannot parse"), ("[" * 5000, "nested")]
)
def test_what_has_no_single_value_is_refused(text, reason):
    with pytest.raises(ValueError, match=reason):
        parse_value(text)


def test_prefixes():
    assert [split_override(text) for text in ("a.b=c=d", "+a=1", "++a=", "~a", "a", "--a=1")] == [
        ("", "a.b", "c=d"),
        ("+", "a", "1"),
        ("++", "a", ""),
        ("~", "a", ""),
        None,
        None,
    ]
