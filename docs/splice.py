"""Replace each table under a `<!-- table: NAME -->` line of the manual with FOLDER/NAME.txt, if that exists."""

import re
import sys
from pathlib import Path

folder = Path(sys.argv[1])


def fresh(match):
    source = folder / f"{match[2]}.txt"
    return match[1] + "\n" + source.read_text(encoding="utf-8") if source.exists() else match[0]


for page in Path(__file__).parent.glob("*.md"):
    text = re.sub(r"(<!-- table: (\w+) -->\n)(?:\n(?:\|.*\n)+)?", fresh, page.read_text(encoding="utf-8"))
    page.write_text(text, encoding="utf-8")
