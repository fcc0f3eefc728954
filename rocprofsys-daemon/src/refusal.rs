//! Errors that are the request's doing, not the daemon's. Each has its own gRPC status.

#[derive(Debug, thiserror::Error)]
pub enum Refusal {
    #[error("{0}")]
    Invalid(String),
    #[error("{0}")]
    NotFound(String),
    #[error("{0}")]
    Denied(String),
    #[error("{0}")]
    OverLimit(String),
    #[error("{0}")]
    WrongState(String),
}

/// Returns early with a [`Refusal`] of the named kind.
macro_rules! refuse {
    ($kind:ident, $($message:tt)+) => {
        return Err($crate::refusal::Refusal::$kind(format!($($message)+)).into())
    };
}
pub(crate) use refuse;
