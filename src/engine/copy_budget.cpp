#include "engine/copy_budget.h"

#include <mutex>
#include <optional>
#include <unordered_map>

#include "engine/free_memory.h"

namespace castwise::engine::copy_budget {
namespace {

/// The copies may take this share of the memory that would be free without them.
constexpr int64_t kFreeMemoryDivisor = 3;
/// Up to this much is granted without measuring, which takes longer than casting a small weight.
constexpr int64_t kUnmeteredBytes = 1 << 20;

struct Account {
  int64_t reserved = 0;
  std::optional<int64_t> limit;
};

struct Ledger {
  std::mutex mutex;
  std::unordered_map<c10::Device, Account> accounts;
};

Ledger& ledger() {
  static auto* instance = new Ledger;  // Never destroyed: copies may be freed at exit.
  return *instance;
}

}  // namespace

Reservation reserve(c10::Device device, int64_t bytes) {
  std::unique_lock lock(ledger().mutex);
  Account& account = ledger().accounts[device];
  if (!account.limit && account.reserved + bytes > kUnmeteredBytes) {
    lock.unlock();
    const int64_t free = free_memory(device);
    lock.lock();
    account.limit = (free + account.reserved) / kFreeMemoryDivisor;
  }
  if (account.reserved + bytes > account.limit.value_or(kUnmeteredBytes)) return nullptr;
  account.reserved += bytes;
  lock.unlock();
  return {&account, [bytes](Account* own) {
            const std::scoped_lock refunding(ledger().mutex);
            own->reserved -= bytes;
          }};
}

void close(c10::Device device) {
  const std::scoped_lock lock(ledger().mutex);
  ledger().accounts[device].limit = 0;
}

void renew() {
  const std::scoped_lock lock(ledger().mutex);
  for (auto& [device, account] : ledger().accounts) account.limit.reset();
}

}  // namespace castwise::engine::copy_budget
