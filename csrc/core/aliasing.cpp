#include "core/aliasing.h"

namespace msf {
namespace {

struct Extent {
  uintptr_t begin, end;
  const char* list;
  int64_t index;

  Extent(const List& tensors, int64_t i)
      : begin(reinterpret_cast<uintptr_t>(tensors[i].span.data)),
        end(begin + tensors[i].numel() * size_of(tensors[i].span.dtype)),
        list(tensors[i].name),
        index(i) {}

  std::string name() const { return list + ("[" + std::to_string(index) + "]"); }
};

[[noreturn]] void refuse(const Extent& target, const Extent& other) {
  throw std::invalid_argument(target.name() + " is updated in place, but shares memory with " +
                              other.name() + ". Give it its own: p.set_data(p.copy())");
}

}  // namespace

void require_no_aliasing(std::initializer_list<List> targets, const List& sources) {
  std::vector<Extent> written;
  for (const List& list : targets) {
    for (int64_t i = 0; i < list.length; ++i) {
      if (list[i].numel() > 0) written.emplace_back(list, i);
    }
  }
  std::sort(written.begin(), written.end(),
            [](const Extent& a, const Extent& b) { return a.begin < b.begin; });
  for (size_t i = 1; i < written.size(); ++i) {
    if (written[i].begin < written[i - 1].end) refuse(written[i], written[i - 1]);
  }

  for (int64_t i = 0; i < sources.length; ++i) {
    const Extent read(sources, i);
    const auto hit = std::partition_point(written.begin(), written.end(),
                                          [&](const Extent& e) { return e.end <= read.begin; });
    if (read.begin == read.end || hit == written.end() || hit->begin >= read.end) continue;
    if (hit->index != i || hit->begin != read.begin || hit->end != read.end) refuse(*hit, read);
  }
}

}  // namespace msf
