"""The values of JSON Schema's `format` that can be enforced, each as a regex for a whole string."""

_YEAR = "(?:[1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_BY_FOUR = "(?:0[48]|[2468][048]|[13579][26])"
_LATE_DAY = "(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31"
_DAY = f"(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|{_LATE_DAY})"
_DATE = f"(?:{_YEAR}-{_DAY}|(?:[0-9]{{2}}{_BY_FOUR}|{_BY_FOUR}00)-02-29)"
_CLOCK = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](?:\.[0-9]+)?(?:Z|[+-]{_CLOCK})"
_HOURS = "T(?:[0-9]+H(?:[0-9]+M(?:[0-9]+S)?)?|[0-9]+M(?:[0-9]+S)?|[0-9]+S)"
_YEARS = "(?:[0-9]+Y(?:[0-9]+M(?:[0-9]+D)?)?|[0-9]+M(?:[0-9]+D)?|[0-9]+D)"

_LABEL = "[a-zA-Z0-9](?:[a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_ATOM = "[a-zA-Z0-9!#$%&'*+/=?^_`{|}~-]+"
_OCTET = "(?:25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_IPV4 = rf"{_OCTET}(?:\.{_OCTET}){{3}}"
_HEX = "[0-9a-fA-F]"
_URI_TEXT = f"(?:[a-zA-Z0-9._~!$&'()*+,;=:@/?-]|%{_HEX}{{2}})"
_URI_REST = f"{_URI_TEXT}*(?:#{_URI_TEXT}*)?"
_HOST = rf"{_LABEL}(?:\.{_LABEL})*"
_URI = (
    "[a-zA-Z][a-zA-Z0-9+.-]*:"
    f"(?://(?:{_HOST}(?::[0-9]{{1,5}})?)?(?:[/?]{_URI_REST})?|/?[a-zA-Z0-9+]{_URI_REST})"
)


def _groups(least: int, most: int) -> str:
    """So many groups of an IPv6 address."""
    if not most:
        return ""
    return (
        f"(?:{_HEX}{{1,4}}(?::{_HEX}{{1,4}}){{{max(least - 1, 0)},{most - 1}}}){'?' * (not least)}"
    )


def _base64(digit: str, optional: str) -> str:
    """Strict decoders want the last digit's unused bits to be zero."""
    endings = f"{digit}[AQgw](?:==){optional}|{digit}{{2}}[AEIMQUYcgkosw048]={optional}"
    return f"(?:{digit}{{4}})*(?:{endings})?"


def _uuid(version: str, variant: str) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}"


_IPV6 = "|".join([_groups(8, 8), *(f"{_groups(n, n)}::{_groups(0, 7 - n)}" for n in range(8))])
_IPV4_INTERFACE = f"{_IPV4}(?:/(?:3[0-2]|[12]?[0-9]))?"
_IPV6_INTERFACE = f"(?:{_IPV6})(?:/(?:12[0-8]|1[01][0-9]|[1-9]?[0-9]))?"

# In JSON, llguidance enforces these itself.
STANDARD_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": f"P(?:{_YEARS}(?:{_HOURS})?|{_HOURS}|[0-9]+W)",
    "email": rf"{_ATOM}(?:\.{_ATOM})*@{_LABEL}(?:\.{_LABEL})+",
    "hostname": _HOST,
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "uuid": _uuid(_HEX, _HEX),
    "uri": _URI,
}
FORMATS = STANDARD_FORMATS | {
    **{f"uuid{version}": _uuid(str(version), "[89abAB]") for version in range(1, 9)},
    "url": _URI,
    "uri-reference": f"{_URI}|[a-zA-Z0-9._~/-]*(?:[?]{_URI_REST}|#{_URI_TEXT}*)?",
    "json-pointer": "(?:/(?:[^~/]|~[01])*)*",
    "base64": _base64("[A-Za-z0-9+/]", ""),
    "base64url": _base64("[A-Za-z0-9_-]", "?"),
    "fraction": r"-?[0-9]+(?:/[1-9][0-9]*|\.[0-9]+)?",
    "ipvanyaddress": f"{_IPV4}|{_IPV6}",
    "ipv4interface": _IPV4_INTERFACE,
    "ipv6interface": _IPV6_INTERFACE,
    "ipvanyinterface": f"{_IPV4_INTERFACE}|{_IPV6_INTERFACE}",
}
# These say what a string is for, or how large a number is stored, and any text may have them.
FREE_FORMATS = frozenset(
    (
        *("path", "file-path", "directory-path", "binary", "password", "text", "textarea"),
        *("int32", "int64", "uint32", "uint64", "float", "double"),
    )
)
