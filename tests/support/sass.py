"""Reading a kernel's machine code."""

import re

_INSTRUCTION = re.compile(r"/\*[0-9a-f]{4,}\*/\s+(.*?) ;")
_WGMMA = re.compile(r"[HQ]GMMA\.64x(\d+)x\S+ R(\d+),")
_WAIT = re.compile(r"WARPGROUP\.DEPBAR\.LE gsb0, 0x(\d)")


def early_reads(sass):
    """Return the instructions that touch a wgmma's sums before it has been waited for.

    The code is read in the order in which it stands, so this sees what follows a loop and not the loop's next turn.
    """
    groups, open_group, found = [], set(), []
    for instruction in _INSTRUCTION.findall(sass):
        if wgmma := _WGMMA.search(instruction):
            width, first = map(int, wgmma.groups())
            open_group |= set(range(first, first + width // 2))
            if "gsb0" in instruction:
                groups, open_group = [*groups, open_group], set()
        elif wait := _WAIT.search(instruction):
            groups = groups[max(0, len(groups) - int(wait[1])) :]
        elif re.match(r"BRA 0x|EXIT", instruction):  # What follows is reached from elsewhere.
            groups = []
        elif open_group.union(*groups) & set(map(int, re.findall(r"\bR(\d+)", instruction))):
            found.append(instruction)
    return found
