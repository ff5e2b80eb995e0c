from collections import Counter
from pathlib import Path

import hcm_monitor


def test_no_file_name_is_used_twice():
    names = Counter(path.name for path in Path(hcm_monitor.__file__).parent.rglob("*.py"))
    assert {name for name, count in names.items() if count > 1} == {"__init__.py"}
