// Search ranking: definitions and titles, then the guides, then the changelog.
var Scorer = {
  objNameMatch: 11,
  objPartialMatch: 2,
  objPrio: { 0: 15, 1: 0, 2: -5 },
  objPrioDefault: 0,
  title: 15,
  partialTitle: 7,
  term: 5,
  partialTerm: 2,
  // Where functions share a parameter name, REINFORCE's definition comes first.
  score: ([pageName, , , , score]) => score * ({ changelog: 0.01, "reference/agents": 1.01 }[pageName] ?? 1),
};
