import inspect
import typing

import nvdp_jax


def classes_in(annotation):
    arguments = typing.get_args(annotation)
    return {found for argument in arguments for found in classes_in(argument)} if arguments else {annotation}


def test_every_type_of_ours_that_a_public_function_or_method_returns_is_public():
    public = [getattr(nvdp_jax, name) for name in nvdp_jax.__all__]
    functions, annotations = list(filter(inspect.isfunction, public)), []
    for kind in filter(inspect.isclass, public):
        for name, member in vars(kind).items():
            member = member.fget if isinstance(member, property) else getattr(member, "__func__", member)
            if inspect.isfunction(member) and not name.startswith("_"):
                functions.append(member)
    for kind in (nvdp_jax.Evaluation, nvdp_jax.Release):
        annotations += [hint for name, hint in typing.get_type_hints(kind).items() if name[0] != "_"]
    annotations += [typing.get_type_hints(function).get("return") for function in functions]
    returned = {found for annotation in annotations for found in classes_in(annotation)}
    ours = {kind for kind in returned if "._" in "." + getattr(kind, "__module__", "")}
    assert {nvdp_jax.PrivacyRecord, nvdp_jax.Empirical, nvdp_jax.Model} <= ours <= set(public)
