#include "probe/search.h"

#include <algorithm>
#include <map>
#include <numeric>

namespace castwise::probe {

std::optional<Subset> minimal_subset(size_t count,
                                     const std::function<bool(const Subset&)>& is_enough) {
  std::map<Subset, bool> verdicts;
  const auto passes = [&](const Subset& subset) {
    if (!verdicts.contains(subset)) verdicts.emplace(subset, is_enough(subset));
    return verdicts[subset];
  };

  Subset chosen;
  while (!passes(chosen)) {
    if (chosen.size() == count) return std::nullopt;
    chosen.resize(std::min(count, 2 * chosen.size() + 1));
    std::iota(chosen.begin(), chosen.end(), 0);
  }

  // From the least likely end, in runs that grow while they can go and shrink when they cannot.
  // Errors can cancel, so dropping one item may free another: repeat until nothing changes.
  for (size_t before = 0; before != chosen.size();) {
    size_t run = before == 0 ? std::max<size_t>(chosen.size() / 4, 1) : 1;
    before = chosen.size();
    for (size_t end = chosen.size(); end > 0;) {
      run = std::min(run, end);
      Subset fewer = chosen;
      const auto last = fewer.begin() + static_cast<std::ptrdiff_t>(end);
      fewer.erase(last - static_cast<std::ptrdiff_t>(run), last);
      if (passes(fewer)) {
        chosen = std::move(fewer);
        end -= run;
        run *= 2;
      } else if (run > 1) {
        run /= 2;
      } else {
        --end;
      }
    }
  }
  return chosen;
}

}  // namespace castwise::probe
