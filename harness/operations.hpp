// What the harness needs from each operation, which defines it in the run.cpp of its folder.
//
// is_implemented_by() says whether a subject has the operation's function. run_case() adds to the session's
// outcome, and throws a SubjectFault if the subject is at fault. explain_calls() finds the cause in what
// run_case() has offered.
#pragma once

#include "harness/session.hpp"
#include "problem/operations.hpp"

namespace attnfuzz {
inline constexpr auto kIdleStep = [](auto...) { return ATTNFUZZ_OK; };
/// A subject that accepts the calls of every operation and does nothing.
inline constexpr AttnfuzzSubject kIdleSubject{
    .device = ATTNFUZZ_CPU, .run = kIdleStep, .split = kIdleStep, .merge = kIdleStep, .delta = kIdleStep};
}  // namespace attnfuzz

namespace attnfuzz::attention {
inline bool is_implemented_by(Operation, const AttnfuzzSubject& subject) { return subject.run != nullptr; }
void run_case(Session& session, const Case& c, const Contract& contract);
Explanation explain_calls(const Contract& contract, const Observations& observations, int threads);
}  // namespace attnfuzz::attention

namespace attnfuzz::merge {
inline bool is_implemented_by(Operation, const AttnfuzzSubject& subject) { return subject.merge != nullptr; }
void run_case(Session& session, const Case& c, const Contract& contract);
Explanation explain_calls(const Contract& contract, const Observations& observations, int threads);
}  // namespace attnfuzz::merge

namespace attnfuzz::delta {
inline bool is_implemented_by(Operation, const AttnfuzzSubject& subject) { return subject.delta != nullptr; }
void run_case(Session& session, const Case& c, const Contract& contract);
Explanation explain_calls(const Contract& contract, const Observations& observations, int threads);
}  // namespace attnfuzz::delta

namespace attnfuzz::planner {
inline bool is_implemented_by(Operation, const AttnfuzzSubject& subject) { return subject.split != nullptr; }
void run_case(Session& session, const Case& c, const Contract& contract);
/// A broken rule is its own explanation.
inline Explanation explain_calls(const Contract&, const Observations&, int) { return {}; }
}  // namespace attnfuzz::planner

namespace attnfuzz::backward {
/// The subject's `run` is the backward pass when the call has a `dout`.
inline bool is_implemented_by(Operation, const AttnfuzzSubject& subject) { return subject.run != nullptr; }
void run_case(Session& session, const Case& c, const Contract& contract);
Explanation explain_calls(const Contract& contract, const Observations& observations, int threads);
}  // namespace attnfuzz::backward
