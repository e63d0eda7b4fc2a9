# shellcheck shell=bash
# shellcheck disable=SC2034 # for the scripts that source this
# A Python program whose writes show whether two images are of one instant: `write DISK DISK STOP_FILE`, `check IMAGE IMAGE`.

# Write N goes to page N / 2 of the two disks in turn, round and round.
in_turn='
import mmap, os, sys
PAGES = 512
mode, *paths = sys.argv[1:]
page_of = lambda number: number.to_bytes(8, "little") * 512
if mode == "write":
    disks = [os.open(path, os.O_WRONLY | os.O_DIRECT) for path in paths[:2]]
    buffer, number = mmap.mmap(-1, 4096), 2
    while not os.path.exists(paths[2]):
        buffer[:] = page_of(number)
        os.pwrite(disks[number % 2], buffer, number // 2 % PAGES * 4096)
        number += 1
else:
    images = [open(path, "rb").read(PAGES * 4096) for path in paths]
    last = max(int.from_bytes(image[at : at + 8], "little") for image in images for at in range(0, len(image), 4096))
    expected = [bytearray(PAGES * 4096), bytearray(PAGES * 4096)]
    for number in range(max(2, last - 2 * PAGES), last + 1):
        at = number // 2 % PAGES * 4096
        expected[number % 2][at : at + 4096] = page_of(number)
    assert last > 0 and images == expected, f"they are not the first {last} writes"
    print(last)
'
