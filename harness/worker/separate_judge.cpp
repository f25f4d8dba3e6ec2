#include "harness/worker/separate_judge.hpp"

#include <limits>

#include "harness/worker/profile.hpp"
#include "support/error.hpp"

namespace attnfuzz {

std::string SeparateJudge::ask(Tag tag, std::string_view body) {
  // If anything is thrown, the process is dropped, because its answer would be read by mistake later.
  std::unique_ptr<Process> process = std::move(process_);
  if (!process) {
    process = std::make_unique<Process>(command_);
    process->ask(Tag::open, encode(Opening{.contract = contract_}), "starting the judge");
  }
  process->send(tag, body);
  for (;;) {
    Process::Reply reply = process->receive(std::numeric_limits<double>::infinity());
    if (!reply.message) throw Error("the process that judges ended with " + process->ending());
    if (reply.message->tag == Tag::error) throw Error(reply.message->body);
    if (reply.message->tag != Tag::answer) continue;
    process_ = std::move(process);
    return std::move(reply.message->body);
  }
}

Outcome SeparateJudge::judge(ObserveRequest request, CaseAnswer answer) {
  if (const std::optional<Failure>& failure = answer.outcome.failure) {
    return {Failure{failure->fault == Fault::refusal ? Fault::refusal : Fault::error, 0, failure->detail}};
  }
  // Otherwise a subject could get out of the cases that it cannot do.
  if (answer.outcome.skipped) return {Failure{Fault::error, 0, "the subject ran out of memory"}};
  request.run.images = std::move(answer.images);
  const Message message = message_for(request);
  const auto judged = decode<CaseAnswer>(ask(message.tag, message.body));
  add_worker_time(Activity::oracle, judged.cost.oracle_seconds);
  return judged.outcome;
}

Explanation SeparateJudge::explain() { return decode<Explanation>(ask(Tag::explain, "")); }

}  // namespace attnfuzz
