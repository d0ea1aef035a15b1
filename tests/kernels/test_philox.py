import pytest

from fp8spec.kernels.reference.sampling import philox, uniform

# Counter, key and result, from tests/kat_vectors of D. E. Shaw Research's Random123.
KNOWN_ANSWERS = [
    "00000000 00000000 00000000 00000000 00000000 00000000 6627e8d5 e169c58d bc57ac4c 9b00dbd8",
    "ffffffff ffffffff ffffffff ffffffff ffffffff ffffffff 408f276d 41c83b0e a20bc7c6 6d5451fd",
    "243f6a88 85a308d3 13198a2e 03707344 a4093822 299f31d0 d16cfe09 94fdcceb 5001e420 24126ea1",
]


@pytest.mark.parametrize("line", KNOWN_ANSWERS, ids=["zeros", "ones", "pi"])
def test_philox_gives_the_published_answers(line):
    words = [int(word, 16) for word in line.split()]
    assert [word.item() for word in philox(words[:4], words[4:6])] == words[6:]


def test_noise_is_keyed_by_token_position_and_stream_and_takes_a_signed_seed():
    word = philox((4, 77, 2, 0), (0xFFFFFFFF, 5))[0].item()
    assert uniform((-1, 5), tokens=5, position=77, stream=2)[4] == (word + 0.5) / 2**32
