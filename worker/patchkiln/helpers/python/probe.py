"""python -c SOURCE COPY NAME...: fail if a module would be loaded from outside the copy. It imports none."""

import importlib.util
import sys

# The working folder goes last: `pytest` does not put it on the path, so an installed package would win there.
sys.path.append(sys.path.pop(0))
copy, *names = sys.argv[1:]
places = {}
for name in names:
    spec = importlib.util.find_spec(name)
    places[name] = (spec and (spec.origin or next(iter(spec.submodule_search_locations or ()), ""))) or ""
# A project need not install every package that it holds.
for name, place in places.items():
    if not place.startswith(copy + "/") and (place or not any(places.values())):
        sys.exit(f"checks would load {name} from {place or 'nowhere'}, not from the copy")
