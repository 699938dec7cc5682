import pytest
from ops.sass import clobbered_operands

LOOP = """
/*0010*/ WARPGROUP.DEPBAR.LE gsb0, 0x{} ;
/*0020*/ HMUL2.BF16_V2 R101, R101, R91.H1_H1 ;
/*0030*/ HGMMA.64x128x16.F32.BF16 R24, R100, gdesc[UR16], R24, gsb0 ;
/*0040*/ @!P0 BRA 0x10 ;
"""


@pytest.mark.parametrize(("pending", "found"), [(0, []), (1, [0x20])])
def test_the_search_sees_a_write_in_the_next_turn(pending, found):
    assert clobbered_operands(LOOP.format(pending)) == found
