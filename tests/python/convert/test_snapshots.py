"""A snapshot notices each way in which Python can change what it has read, and keeps nothing alive."""

import collections
import gc
import sys
import sysconfig
import types
import weakref

import pytest

from leanops._snapshot import Memo, Unwatchable

pytestmark = pytest.mark.skipif(
    bool(sysconfig.get_config_var("Py_GIL_DISABLED")) or sys.version_info[:3] == (3, 13, 0),
    reason="snapshots need the GIL, and to be told of each store",
)

Pair = collections.namedtuple("Pair", "first second")


class Slotted:
    __slots__ = ("value",)


def sample():
    """An instance of classes of its own, which holds one of each kind of object."""

    class Base:
        inherited = 1.5

    class Middle(Base):
        pass

    class Owner(Middle):
        def set_number(self, number):
            self.number = number

    enclosed = float("2.5")

    def function(usual=1, *, named=2):
        return enclosed

    owner = Owner()
    vars(owner).update(number=1.5, table={"key": 1}, ordered=collections.OrderedDict(), items=[float("1.5"), [2]])
    vars(owner).update(function=function, bare=lambda: None, slotted=Slotted(), pair=Pair(1, [2]), target=Base())
    vars(owner).update(module=types.ModuleType("sample"), reference=weakref.ref(owner.target))
    owner.slotted.value = owner.module.value = float("1.5")
    return owner


def remember(owner):
    def watch(snapshot):
        def read(path):
            value = owner
            for name in path.split("."):
                value = snapshot.item(value, int(name)) if name.isdigit() else snapshot.attribute(value, name)
            return value

        snapshot.root(owner)
        for path in ("number", "inherited", "table", "ordered", "slotted.value", "module.value", "bare.__defaults__"):
            read(path)
        for field in ("__code__", "__defaults__.0", "__kwdefaults__", "__closure__.0.cell_contents"):
            read(f"function.{field}")
        read("set_number.__func__.__code__")
        snapshot.contents(read("items"))
        snapshot.contents(read("pair.second"))
        snapshot.referent(read("reference"))
        snapshot.absence(owner, "late")
        return "noted"

    memo = Memo()
    for _ in range(2):
        memo.renew(watch, lambda: True)
    assert memo.recall() == "noted"
    return memo


def replace_at_the_same_address(owner):
    """Python gives a freed float's memory to the next."""
    owner.items[0] = None
    owner.items[0] = float("7.5")


def with_other_bases(owner):
    for _ in range(2):  # The second tuple may take the first's address.
        type(owner).__bases__ = (type("Other", (type(owner).__mro__[-2],), {"inherited": 2}),)


CHANGES = {
    "attribute": lambda owner: setattr(owner, "number", 2),
    "attribute_by_dict": lambda owner: vars(owner).update(number=2),
    "deleted_attribute": lambda owner: delattr(owner, "number"),
    "new_attribute": lambda owner: setattr(owner, "late", 2),
    "new_dict": lambda owner: setattr(owner, "__dict__", {**vars(owner), "number": 2}),
    "new_class": lambda owner: setattr(owner, "__class__", type(owner).__base__),
    "new_bases": with_other_bases,
    "member_of_class": lambda owner: setattr(type(owner), "late", 2),
    "member_of_base": lambda owner: setattr(type(owner).__mro__[2], "inherited", 2),
    "member_in_between": lambda owner: setattr(type(owner).__base__, "inherited", 2),
    "entry": lambda owner: owner.table.__setitem__("key", 2),
    "default_entry": lambda owner: owner.table.setdefault("other", 2),
    "popped_entry": lambda owner: owner.table.popitem(),
    "cleared": lambda owner: owner.table.clear(),
    "first_entry": lambda owner: owner.ordered.update(key=2),
    "item": lambda owner: owner.items.__setitem__(0, 2),
    "item_at_the_same_address": replace_at_the_same_address,
    "inner_item": lambda owner: owner.items[1].__setitem__(0, 3),
    "appended": lambda owner: owner.items.extend(range(10**5)),
    "reversed": lambda owner: owner.items.reverse(),
    "inside_a_tuple": lambda owner: owner.pair.second.clear(),
    "slot": lambda owner: setattr(owner.slotted, "value", 2),
    "emptied_slot": lambda owner: delattr(owner.slotted, "value"),
    "global": lambda owner: exec("global value; value = 2", vars(owner.module)),
    "code": lambda owner: setattr(owner.function, "__code__", owner.function.__code__.replace(co_name="other")),
    "method": lambda owner: setattr(type(owner).set_number, "__code__", (lambda self, number: None).__code__),
    "defaults": lambda owner: setattr(owner.function, "__defaults__", (2,)),
    "first_defaults": lambda owner: setattr(owner.bare, "__defaults__", (2,)),
    "keyword_default": lambda owner: owner.function.__kwdefaults__.update(named=3),
    "cell": lambda owner: setattr(owner.function.__closure__[0], "cell_contents", 2),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_is_noticed(name):
    memo = remember(owner := sample())
    CHANGES[name](owner)
    assert memo.recall() is None


def test_a_store_that_the_interpreter_has_specialised_is_noticed():
    owner = sample()
    for number in range(1000):
        owner.set_number(number)
    memo = remember(owner)
    owner.set_number(-1)
    assert memo.recall() is None


def test_reading_and_changing_other_objects_goes_unnoticed():
    memo, other = remember(owner := sample()), sample()
    for change in ("attribute", "member_of_base", "entry", "item", "cell"):
        CHANGES[change](other)
    for _ in range(1000):
        assert owner.function() + owner.inherited + owner.reference().inherited == 5.5
    gc.collect()
    assert memo.recall() == "noted"


def test_setting_an_attribute_to_what_it_is_goes_unnoticed():
    memo = remember(owner := sample())
    object.__setattr__(owner, "number", owner.number)
    assert memo.recall() == "noted"


def test_what_it_watches_may_die():
    memo = remember(owner := sample())
    references = [weakref.ref(each) for each in (owner, type(owner), owner.function)]
    del owner
    gc.collect()
    assert [each() for each in references] == [None] * 3
    assert memo.recall() is None


class Computes:
    by_property = property(lambda self: 1)

    def __getattr__(self, name):
        return 1


class Intercepts:
    value = 1

    def __getattribute__(self, name):
        return 1


@pytest.mark.parametrize(
    ("owner", "name"),
    [(Computes(), "by_property"), (Computes(), "other"), (Intercepts(), "value")],
)
def test_a_computed_attribute_is_refused(owner, name):
    def watch(snapshot):
        with pytest.raises(Unwatchable):
            snapshot.attribute(snapshot.watch(owner), name)
        return "refused"

    memo = Memo()
    for _ in range(2):
        memo.renew(watch, lambda: True)
    assert memo.recall() == "refused"


def test_a_custom_lookup_is_itself_found_without_running_it():
    class Own:
        def __getattribute__(self, name):
            raise AssertionError(name)

    def watch(snapshot):
        return snapshot.attribute(snapshot.attribute(snapshot.watch(owner), "__getattribute__"), "__func__").__name__

    memo, owner = Memo(), Own()
    for _ in range(2):
        memo.renew(watch, lambda: True)
    assert memo.recall() == "__getattribute__"
    del Own.__getattribute__
    assert memo.recall() is None


def test_a_snapshot_is_dropped_if_the_check_no_longer_passes():
    memo = Memo()
    for _ in range(2):
        memo.renew(lambda _: "noted", lambda: False)
    assert memo.recall() is None


def snapshots_taken(calls, period):
    """For a dict that changes every `period` calls."""
    memo, table, taken = Memo(), {}, []
    for call in range(calls):
        if call % period == 0:
            table["call"] = call
        if memo.recall() is None:
            memo.renew(lambda snapshot: taken.append(snapshot.watch(table)) or True, lambda: True)
    return len(taken)


def test_snapshots_become_rare_if_they_do_not_last():
    assert snapshots_taken(1000, period=1) <= 6
    assert snapshots_taken(1000, period=10) <= 6
    assert snapshots_taken(1000, period=100) == 10
