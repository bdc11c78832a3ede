"""The API reference, which is generated from the docstrings, covers the public names and their arguments."""

import dataclasses
import importlib.metadata
import inspect
import operator
import re
import typing

import jax_attn
from support.manual import ROOT, TEXT

REFERENCE = "\n".join(text for page, text in TEXT.items() if page.startswith("reference/"))
# Each entry's name within jax_attn, and the members that it shows.
ENTRIES = {
    name: re.findall(r"\w+", members)
    for name, members in re.findall(r"^::: jax_attn\.(\S+)(?:\n +options:\n +members: \[(.*)\])?", REFERENCE, re.M)
}


def public(name):
    return operator.attrgetter(name)(jax_attn)


def described_arguments(name, seen=()):
    """The arguments that an entry's docstring describes, with those of the entries that it links to."""
    text = inspect.getdoc(public(name))
    links = set(re.findall(r"\]\[jax_attn\.([\w.]+)\]", text)) - set(seen)
    own = set(re.findall(r"^    \*{0,2}(\w+): ", text, re.M))
    return own.union(*(described_arguments(link, (*seen, name)) for link in links))


def test_every_public_name_has_an_entry():
    modules = [f"{api}.{name}" for api in ("linen", "nnx") for name in public(api).__all__]
    assert sorted(ENTRIES) == sorted([*jax_attn.__all__, *modules])


def test_every_public_method_has_an_entry():
    for name, members in ENTRIES.items():
        if inspect.isclass(cls := public(name)) and not name.startswith("linen.") and not issubclass(cls, tuple):
            fields = {field.name for field in dataclasses.fields(cls)} if dataclasses.is_dataclass(cls) else set()
            methods = {each for each, x in vars(cls).items() if not each.startswith("_") and hasattr(x, "__get__")}
            assert methods - fields <= set(members), name


def test_every_argument_is_described():
    names = {*ENTRIES, *(f"{name}.{member}" for name, members in ENTRIES.items() for member in members)}
    never_called_by_users = {"remat_policy", "AttentionResult", "Patch", "Fused"}
    described_in_prose = {"from_zigzag", "nnx.DotProductAttention", *(x for x in ENTRIES if x.startswith("linen."))}
    for name in names - never_called_by_users - described_in_prose:
        if callable(thing := public(name)):
            is_nnx_class = name.startswith("nnx.") and name in ENTRIES  # Its metaclass hides the signature.
            arguments = set(inspect.signature(thing.__init__ if is_nnx_class else thing).parameters) - {"self"}
            in_the_summary = {"inputs"} if "Encoder" in name else set()
            set_by_create = {"spec", "layout"} if name == "KVCache" else set()
            assert arguments - in_the_summary - set_by_create <= described_arguments(name), name


def test_the_types_that_public_functions_return_are_public():
    def own_classes(annotation):
        inner = [cls for argument in typing.get_args(annotation) for cls in own_classes(argument)]
        is_own = inspect.isclass(annotation) and annotation.__module__.startswith("jax_attn")
        return [annotation, *inner] if is_own else inner

    things = [public(name) for name in jax_attn.__all__]
    things += [public(f"{name}.{member}") for name in jax_attn.__all__ for member in ENTRIES[name]]
    functions = [thing.fget if isinstance(thing, property) else thing for thing in things]
    annotations = [typing.get_type_hints(each).get("return") for each in functions if inspect.isroutine(each)]
    returned = {cls.__name__: cls for annotation in annotations for cls in own_classes(annotation)}
    assert len(returned) >= 3
    assert {name: getattr(jax_attn, name, None) for name in returned} == returned


def test_the_version_is_the_packages_and_the_changelogs():
    newest = re.search(r"^## (.*)", (ROOT / "CHANGELOG.md").read_text(encoding="utf-8"), re.M)[1]
    assert jax_attn.__version__ == importlib.metadata.version("jax-attn") == newest
