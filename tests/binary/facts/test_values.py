from hypothesis import given
from hypothesis import strategies as st

from bento.binary.facts.values import Unknown, same_line

offsets = st.integers(-200, 200)
alignments = st.sampled_from([1, 2, 8, 16, 32, 64])


@given(alignments, offsets, offsets)
def test_a_line_is_proved_exactly_when_it_holds_for_every_base(alignment, first, second):
    base = Unknown(0, frozenset(), alignment).value
    always = all((b + first) // 64 == (b + second) // 64 for b in range(0, 64, alignment))
    assert same_line(base.plus(first), base.plus(second), ()) == always


@given(st.sampled_from([8, 16, 64]), offsets, offsets, offsets)
def test_a_rounded_pointer_is_never_put_in_a_wrong_line(alignment, inner, first, second):
    pointer, rounded = Unknown(0, frozenset()), Unknown(1, frozenset(), alignment)
    rounded.rounds = pointer.value.plus(inner)
    assert same_line(rounded.value, rounded.rounds, ())
    if same_line(rounded.value.plus(first), pointer.value.plus(second), ()):
        for base in range(64):
            assert (((base + inner) & -alignment) + first) // 64 == (base + second) // 64


def test_nothing_is_proved_across_the_node_that_changes_the_value():
    value = Unknown(0, frozenset([7])).value
    assert same_line(value, value, [6, 8])
    assert not same_line(value, value, [7])
