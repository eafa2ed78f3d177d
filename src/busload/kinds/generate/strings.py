"""A schema's formats and patterns, as patterns that llguidance can follow and that take no more."""

import re

from busload.kinds.generate.schemas import GiveUp
from busload.wire.results import Json

_MONTH_AND_DAY = (
    "(0[13578]|1[02])-(0[1-9]|[12][0-9]|3[01])|(0[469]|11)-(0[1-9]|[12][0-9]|30)|02-(0[1-9]|1[0-9]|2[0-8])"
)
_LEAP_YEAR = "[1-9][0-9](0[48]|[2468][048]|[13579][26])|([2468][048]|[13579][26])00"
_DATE = f"([1-9][0-9]{{3}}-({_MONTH_AND_DAY})|({_LEAP_YEAR})-02-29)"
_CLOCK = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](\.[0-9]{{1,6}})?(Z|[+-]{_CLOCK})"
_HEX = "[0-9a-fA-F]"

LLGUIDANCE_FORMATS = frozenset({
    "date", "time", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "uri", "uuid",
})  # fmt: skip
FORMAT_PATTERNS = {
    # llguidance's own would give 29 February in any year, and leap seconds, which few programs can read.
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "base64": "([A-Za-z0-9+/]{4})*([A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?",
    "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    **{
        f"uuid{version}": f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-[89abAB]{_HEX}{{3}}-{_HEX}{{12}}"
        for version in range(1, 9)
    },
}

_URI_CHAR = f"([A-Za-z0-9._~!$&'()*+,;=-]|%{_HEX}{{2}})"
_PATH_CHAR = f"({_URI_CHAR}|[:@])"
_SCHEME = "[A-Za-z][A-Za-z0-9+.-]*:"
_URI_START = f"({_SCHEME})?//{_URI_CHAR}*(:[0-9]+)?|({_SCHEME}/?|/){_PATH_CHAR}+|({_URI_CHAR}|@)+"
_QUERY = f"({_PATH_CHAR}|[/?])*"
_URI_REFERENCE = f"(({_URI_START})(/{_PATH_CHAR}*)*|/?)([?]{_QUERY})?(#{_QUERY})?"
_POINTER = r"(/([^~/\x00]|~[01])*)*"
_VARIABLE = "[A-Za-z0-9_]+[*]?"
# Formats of which we write only the usual texts, so these cannot judge another writer's.
_USUAL_PATTERNS = {
    "uri-reference": _URI_REFERENCE,
    "iri-reference": _URI_REFERENCE,
    "uri-template": f"([A-Za-z0-9._~:/?#@!$&()*+,;=-]|[{{][+#./;?&]?{_VARIABLE}(,{_VARIABLE})*[}}])*",
    "json-pointer": _POINTER,
    "relative-json-pointer": f"(0|[1-9][0-9]*)(#|{_POINTER})",
}
_USUAL_FORMATS = {"iri": "uri", "idn-email": "email", "idn-hostname": "hostname", "name-email": "email"}

# llguidance has no negative look-ahead, with which zod begins an e-mail address and writes a duration.
_HOURS = r"T(\d+H(\d+M)?(\d+S)?|\d+M(\d+S)?|\d+S)"
_NO_STRAY_DOTS = r"^(?!\.)(?!.*\.\.)"
_DURATION = r"^P(?:(\d+W)|(?!.*W)(?=\d|T\d)(\d+Y)?(\d+M)?(\d+D)?(T(?=\d)(\d+H)?(\d+M)?(\d+([.,]\d+)?S)?)?)$"
_RESPELLED = {
    _NO_STRAY_DOTS: r"^(?=[^.](?:[^.]|\.[^.])*$)",
    _DURATION: rf"^P(\d+W|(\d+Y(\d+M)?(\d+D)?|\d+M(\d+D)?|\d+D)({_HOURS})?|{_HOURS})$",
}

_CLASS = r"\[\^?\]?(?:\\.|\[[^\]]*\]|[^\[\]\\])*\]"
# A class of characters, or else an escape, which may hide a bracket.
_CLASS_OR_ESCAPE = re.compile(rf"({_CLASS}|\\[pP](?:\{{[^}}]*\}}|.))|\\.", re.DOTALL)
_ATOM = rf"{_CLASS}|\\.|[^\[\\()]"
_LEADING_LOOK_AHEAD = re.compile(rf"\^\(\?=((?:{_ATOM}|\((?:{_ATOM})*+\))*+)\)(?![*?{{])")


def narrow_string(node: Json, give_up: GiveUp) -> None:
    """A format that we do not know is an annotation, as in JSON Schema itself."""
    patterns = _plain_patterns(node.pop("pattern")) if "pattern" in node else []
    name: str = node.pop("format", "")
    name = _USUAL_FORMATS.get(name, name)
    if pattern := FORMAT_PATTERNS.get(name) or _USUAL_PATTERNS.get(name):
        patterns.append(f"^{pattern}$")
    elif name in LLGUIDANCE_FORMATS:
        node["format"] = name
    elif name == "regex":
        give_up(node, "format", "names 'regex', which is not supported")
    if patterns:
        node["pattern"] = patterns[0]
    for pattern in patterns[1:]:
        node["allOf"] = [*node.get("allOf", ()), {"$comment": node["$comment"], "pattern": pattern}]


def _plain_patterns(pattern: str) -> list[str]:
    """Patterns that must all match. A look-ahead at the start is one of its own."""
    for start, respelled in _RESPELLED.items():
        if pattern.startswith(start):
            pattern = respelled + pattern.removeprefix(start)
    patterns = []
    while found := _LEADING_LOOK_AHEAD.match(pattern):
        patterns.append(f"^(?:{found[1]})")
        pattern = "^" + pattern[found.end() :]
    return [for_llguidance(each) for each in (pattern, *patterns)]


def for_llguidance(pattern: str) -> str:
    """llguidance adds the quote and the backslash to a class with every control character, such as [^"]."""

    def without_nul(found: re.Match[str]) -> str:
        may_have_nul = found[1] and not set(found[1]).isdisjoint("^\\\0")
        return rf"[{found[1]}--\x{{0}}]" if may_have_nul else found[0]

    return _CLASS_OR_ESCAPE.sub(without_nul, without_needless_escapes(pattern))


def without_needless_escapes(pattern: str) -> str:
    """JavaScript lets any sign be escaped. Rust refuses some, and reads \\< as the start of a word."""
    return re.sub(r"(?s)\\([<>]|[^\x00-\x7f])|(\\.)", r"\1\2", pattern)
