import re
from pathlib import Path

import optim_transforms

HEIGHT = {"_core": 0, "_numerics": 1, "_blocks": 2, "_optimizers": 3, "demo": 5}
HEIGHT |= dict.fromkeys(["_wrappers", "_tools", "pytorch"], 4)


def test_imports_point_down():
    package = Path(optim_transforms.__file__).parent
    for path in package.glob("*/**/*.py"):
        layer, source = path.relative_to(package).parts[0], path.read_text(encoding="utf-8")
        for imported in re.findall(r"from optim_transforms\.(\w+)", source):
            assert HEIGHT[imported] <= HEIGHT[layer], f"{path} imports {imported}"
